"""One process with both receivers, the API and the page."""

import gc
import logging
import os
import signal
import socket
import sys

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own lines would bury our message about a port in use

import uvicorn

from spanledger.api.access import Access
from spanledger.api.app import create_app
from spanledger.collector.grpc_server import bind_grpc
from spanledger.collector.http import otlp_route, refusal
from spanledger.collector.receiver import Receiver
from spanledger.ledger import BadInput, Ledger
from spanledger.ledger.store.store import Store

DRAIN_S = 15


def run_server(
    store: Store, ledger: Ledger, receiver: Receiver, access: Access, *, host: str, port: int, grpc_port: int
) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests under way are answered and their spans settled."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    listener = _listen(host.strip("[]"), port)
    address, port = listener.getsockname()[:2]
    address = f"[{address}]" if ":" in address else address
    grpc_server, grpc_port = bind_grpc(receiver, f"{address}:{grpc_port}", access.may_send)
    store.open(create=True)
    app = create_app(store, ledger, access, ingest=[otlp_route(receiver)], ingest_refusal=refusal)
    config = uvicorn.Config(
        app, log_config=None, access_log=False, timeout_graceful_shutdown=DRAIN_S, ws_max_size=4096, lifespan="off"
    )
    server = uvicorn.Server(config)
    # uvicorn raises these again when it is done, which would end the drain.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
    # A batch makes many short-lived objects and next to no cycles, so frequent collections only cost time.
    gc.freeze()
    gc.set_threshold(50_000)
    receiver.start()
    grpc_server.start()
    print(f"Ledger:    {store.database.name}", file=sys.stderr)
    print(f"Page, API: http://{address}:{port}", file=sys.stderr)
    print(f"OTLP/HTTP: http://{address}:{port}/v1/traces", file=sys.stderr)
    print(f"OTLP/gRPC: {address}:{grpc_port}", file=sys.stderr, flush=True)
    try:
        server.run([listener])
    finally:
        grpc_server.stop(DRAIN_S).wait()
        receiver.stop()
        store.close()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise BadInput(f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
