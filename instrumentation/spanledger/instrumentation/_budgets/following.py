"""The thread that keeps this process's balances and prices up to date, from its database or from a server."""

import os
import threading
import time
from contextlib import suppress
from typing import Protocol

import msgspec
from opentelemetry import context as otel_context

from spanledger.instrumentation._budgets.balances import stored_budgets
from spanledger.instrumentation._shared.faults import contain_faults, logger
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.ledger.budgets import FEED_PATH, BalanceFeed
from spanledger.ledger.errors import BadInput, LedgerError, StoreUnavailable
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.changes import with_entries
from spanledger.ledger.pricing.price_file import PriceFile, parse_price_file, read_price_file
from spanledger.ledger.store import FilePath, Store, default_prices
from spanledger.ledger.text import hex_digest

FIRST_FETCH_S = 2.0
FETCH_EVERY_S, FETCH_AFTER_A_CHANGE_S = 1.0, 0.5
_TIDY_EVERY_S = 5.0
_SERVER_TIMEOUT_S = 10.0
_STATUS_ADVICE = {401: " Set SPANLEDGER_FIGURES_TOKEN to the server's.", 404: " It must be a server of this release."}


class BalanceSource(Protocol):
    def balance_feed(self, cursor: str | None) -> BalanceFeed: ...

    def settle_abandoned(self, age_s: float) -> bool: ...


class Server:
    """The ledger's server, for a process that only exports. It also gives the prices that are stored there."""

    def __init__(self, endpoint: str, token: str, own_prices: PriceFile) -> None:
        import urllib3

        self._urllib3, self._own_prices = urllib3, own_prices
        self._url = endpoint.rstrip("/").removesuffix("/v1/traces") + FEED_PATH
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._prices_digest = hex_digest("")
        self._pools: dict[int, urllib3.PoolManager] = {}
        """By process, since a forked child must not use its parent's connection."""

    def balance_feed(self, cursor: str | None) -> BalanceFeed:
        pool = self._pools.get(pid := os.getpid()) or self._pools.setdefault(pid, self._urllib3.PoolManager())
        fields = {"prices": self._prices_digest} | ({} if cursor is None else {"cursor": cursor})
        try:
            answer = pool.request(
                "GET", self._url, fields=fields, headers=self._headers, timeout=_SERVER_TIMEOUT_S, retries=False
            )
            if (status := answer.status) != 200:
                raise StoreUnavailable(f"SPANLEDGER_ENDPOINT answers {status}.{_STATUS_ADVICE.get(status, '')}")
            feed = msgspec.json.decode(answer.data, type=BalanceFeed)
        except (self._urllib3.exceptions.HTTPError, ValueError) as error:  # its text may quote the token
            raise StoreUnavailable(f"SPANLEDGER_ENDPOINT gives no balances ({type(error).__name__}).") from None
        if feed.own_prices is not None:
            self._prices_digest = hex_digest(feed.own_prices)
            with contain_faults("reading the ledger's prices"):
                entries = with_entries(parse_price_file(feed.own_prices).entries, self._own_prices.entries)
                _use_prices(PriceBook(PriceFile(entries=tuple(entries))))
        return feed

    def settle_abandoned(self, age_s: float) -> bool:
        return False  # the server does that


class _Follower:
    def __init__(self, source: BalanceSource) -> None:
        self._source = source
        self._cursor: str | None = None
        self._is_out_of_reach = False
        self.start()

    def start(self) -> None:
        self.has_fetched, self.stopping = threading.Event(), threading.Event()
        threading.Thread(target=self._work, name="spanledger-budgets", daemon=True).start()

    def _work(self) -> None:
        otel_context.attach(otel_context.set_value(otel_context._SUPPRESS_INSTRUMENTATION_KEY, True))
        pause_s = 0.0 if self._cursor is None else FETCH_AFTER_A_CHANGE_S  # a forked child has its parent's balances
        tidy_at = 0.0
        while not self.stopping.wait(pause_s):
            before, began = self._cursor, time.monotonic()
            with contain_faults("fetching the budgets"):
                if self._fetch() and stored_budgets.exist and began >= tidy_at:
                    tidy_at = began + _TIDY_EVERY_S
                    stored_budgets.tidy()
                    with suppress(LedgerError):  # at the start, all that the last process left must count
                        if self._source.settle_abandoned(0 if before is None else _TIDY_EVERY_S):
                            self._fetch()
            self.has_fetched.set()
            period_s = FETCH_EVERY_S if before == self._cursor else FETCH_AFTER_A_CHANGE_S
            pause_s = max(began + period_s - time.monotonic(), period_s / 4)

    def _fetch(self) -> bool:
        try:
            feed = self._source.balance_feed(self._cursor)
        except LedgerError as error:
            if not (self._is_out_of_reach or self.stopping.is_set()):
                self._warn(error)
            self._is_out_of_reach = True
            return False
        if not self.stopping.is_set():
            stored_budgets.follow(feed)
        self._cursor, self._is_out_of_reach = feed.cursor, False
        return True

    def _warn(self, error: LedgerError) -> None:
        if stored_budgets.exist:
            logger.warning("Budgets go on from their last balances and this process's own spend. %s", error)
        elif self._cursor is None and not isinstance(self._source, Store):  # a store's writer tells of its outage
            logger.warning("No stored budget applies until the ledger answers. %s", error)


_followers: list[_Follower] = []


def follow_budgets(source: BalanceSource | None) -> None:
    """Follows this source in place of any other. It waits briefly for the balances, so that a restart opens no hole."""
    while _followers:
        _followers.pop().stopping.set()
    if source is None:
        stored_budgets.forget()
        return
    _followers.append(follower := _Follower(source))
    if not follower.has_fetched.wait(FIRST_FETCH_S) and not stored_budgets.exist:
        logger.warning("The ledger is slow to answer, and no stored budget applies until it does.")


def price_budgets_by(path: FilePath | None) -> PriceFile:
    """Load the budgets' prices where there is no database. A bad file only warns, so that spans are still exported."""
    book = PriceBook()
    try:
        if path := path or default_prices():
            book = PriceBook(read_price_file(path))
            book.check_aliases()
    except BadInput as error:
        logger.warning("Budgets may not use your own prices. %s", error)
    _use_prices(book)
    return book.own


def _use_prices(book: PriceBook) -> None:
    runtime.prices = lambda: book


def _restart_in_child() -> None:
    for follower in _followers:
        follower.start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_in_child)
