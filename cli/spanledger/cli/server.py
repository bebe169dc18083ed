"""The process that `serve` runs: both OTLP receivers, the API and the page, and its chores."""

import asyncio
import gc
import logging
import re
import signal
import socket
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from spanledger.api.access import Access
from spanledger.api.app import create_app
from spanledger.collector.bodies import READ_DEADLINE_S
from spanledger.collector.grpc import GrpcServer
from spanledger.collector.http import otlp_routes, refusal
from spanledger.collector.receiver import Receiver
from spanledger.ledger import BadInput, Ledger, LedgerError
from spanledger.ledger.pricing.published import fetch_table
from spanledger.ledger.reports.parameters import moment, to_ns
from spanledger.ledger.store import Analytics, PruneSelection, Store

logger = logging.getLogger("spanledger")

PRUNE_INTERVAL_S = 600.0
LONG_TASK_NS = 6 * 3_600 * 10**9
PRICE_CHECK_INTERVAL_S = 3_600.0

CLOSE_AFTER_S = READ_DEADLINE_S + 2  # the OTLP route first gets its chance to say why

DRAIN_S = 15
OPEN_FILES = 65_536
THREAD_SWITCH_S = 0.001


class Chore(ABC):
    """Work that the server repeats on a thread of its own. A failure is logged, and the next round tries again."""

    def __init__(self, name: str, interval_s: float, *, stop_wait_s: float) -> None:
        self._name, self._interval_s, self._stop_wait_s = name, interval_s, stop_wait_s
        self._stopping = threading.Event()
        self._worker = threading.Thread(target=self._work, name=f"spanledger: {name}", daemon=True)

    def __enter__(self) -> None:
        self._worker.start()

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._worker.join(self._stop_wait_s)

    @abstractmethod
    def _round(self) -> None: ...

    def _work(self) -> None:
        while not self._stopping.is_set():
            try:
                self._round()
            except Exception as error:
                logger.warning("Cannot %s for now: %s", self._name, error, exc_info=not isinstance(error, LedgerError))
            self._stopping.wait(self._interval_s)


class Retention(Chore):
    """`serve --retain`, which keeps pruning all that is older than `age`."""

    def __init__(self, store: Store, age: str) -> None:
        # Months and minutes are both written with an m, and to mistake one for the other would be a disaster.
        if not re.fullmatch(r"[1-9]\d{0,3} ?[hdw]", age.strip(), re.IGNORECASE):
            raise BadInput(f"--retain must be an age in hours, days or weeks, such as 90d, not {age!r}.")
        super().__init__("prune", PRUNE_INTERVAL_S, stop_wait_s=10)
        self._store, self._age, self._text_gone_before_ns = store, age, 0

    def _round(self) -> None:
        oldest = moment(self._age, "--retain")
        assert oldest is not None
        # A run keeps its start and its gaps for a later task, which may still wait to be settled.
        with suppress(LedgerError):
            self._store.catch_up()
        prune = partial(self._store.prune, goes_on=lambda: not self._stopping.is_set())
        before_ns = to_ns(oldest)
        # To delete spend that a budget still counts would give it back. Those tasks lose only their text for now.
        kept_since_ns = min(before_ns, Ledger(self._store).budgeted_since_ns() or before_ns)
        prune(PruneSelection(before_ns=kept_since_ns))
        if kept_since_ns < before_ns:
            prune(PruneSelection(before_ns=before_ns, passes_over_ns=self._text_gone_before_ns), content_only=True)
            self._text_gone_before_ns = before_ns - LONG_TASK_NS


class PriceUpdates(Chore):
    """`serve --update-prices`. The ledger says when one is due, so restarts and other servers add no fetches."""

    def __init__(self, store: Store, url: str | None) -> None:
        super().__init__("update prices", PRICE_CHECK_INTERVAL_S, stop_wait_s=1)
        self._store, self._url = store, url

    def _round(self) -> None:
        if self._store.stored_prices.is_update_due():
            changes = self._store.stored_prices.replace_table(fetch_table(self._url))
            if not changes.is_empty:
                logger.warning("The price table changed. %s Stored calls keep their cost until `rebuild`.", changes)


class _ProtocolWithDeadline(HttpToolsProtocol):
    """uvicorn's protocol with a deadline: it closes if headers or a body stall, even after a refusal."""

    _closing: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_waiting()

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:  # any byte ends uvicorn's own wait for the next request
            self._start_waiting()
        super().data_received(data)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._stop_waiting()
        self._start_waiting()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self.parser.should_upgrade() or not self.cycle.response_complete:
            self._stop_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_waiting()

    def _start_waiting(self) -> None:
        self._closing = self._closing or self.loop.call_later(CLOSE_AFTER_S, self.transport.abort)

    def _stop_waiting(self) -> None:
        if self._closing:
            self._closing.cancel()
            self._closing = None


def run_server(
    store: Store,
    ledger: Ledger,
    receiver: Receiver,
    access: Access,
    *,
    analytics: Analytics | None,
    chores: Iterable[Chore],
    host: str,
    port: int,
    grpc_port: int,
) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests under way are answered and their spans settled."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    _allow_many_connections()
    listener, grpc_listener = _listen(host, port, "--port"), _listen(host, grpc_port, "--grpc-port")
    store.open(create=True)
    config = uvicorn.Config(
        create_app(store, ledger, access, analytics=analytics, ingest=otlp_routes(receiver), ingest_refusal=refusal),
        http=_ProtocolWithDeadline,
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=DRAIN_S,
        ws_max_size=4096,
        lifespan="off",
    )
    server, grpc_server = uvicorn.Server(config), GrpcServer(receiver, access.may_send)

    async def serve() -> None:
        await grpc_server.start(grpc_listener)
        try:
            await server.serve([listener])
        finally:
            await grpc_server.stop(DRAIN_S)

    # uvicorn raises these again when it is done, which would end the drain.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
    gc.freeze()  # what is loaded by now stays, so no collection need look at it
    # Beside a thread that checks a huge request, each database call waits this long for the interpreter.
    # At the default of 5 ms, the settler can hold SQLite's write lock until other senders are refused.
    sys.setswitchinterval(THREAD_SWITCH_S)
    receiver.start()
    print(f"Ledger:    {store.name}", file=sys.stderr)
    if analytics:
        print(f"Analytics: {analytics.name}", file=sys.stderr)
    print(f"Page, API: http://{_address(listener)}", file=sys.stderr)
    print(f"OTLP/HTTP: http://{_address(listener)}/v1/traces", file=sys.stderr)
    print(f"OTLP/gRPC: {_address(grpc_listener)}", file=sys.stderr, flush=True)
    try:
        with analytics.following() if analytics else nullcontext(), ExitStack() as running:
            for chore in chores:
                running.enter_context(chore)
            asyncio.run(serve())
    finally:
        receiver.stop()
        store.close()


def _allow_many_connections() -> None:
    """Under the usual soft limit of 1,024 files, idle connections would keep the database from opening."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 < hard < OPEN_FILES else OPEN_FILES, hard))


def _listen(host: str, port: int, option: str) -> socket.socket:
    try:
        listener = socket.create_server(
            (host.strip("[]"), port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise BadInput(f"Cannot listen on {host}:{port}: {cause}. Choose another {option} or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
