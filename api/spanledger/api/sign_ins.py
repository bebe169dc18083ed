"""A browser's sign-in, from the cookie that proves it to its end.

A cookie is signed with a token, and only sign-outs are stored. So any server with the same tokens accepts it, and
signing in works on a database that cannot be written.
"""

import asyncio
import hmac
import logging
import re
import secrets
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from starlette.concurrency import run_in_threadpool

from spanledger.ledger import Ledger, LedgerError
from spanledger.ledger.store import Store

logger = logging.getLogger("spanledger")

LIFETIME_S = 30 * 86_400
RETRY_S = 2.0
_KEPT_S = 2 * LIFETIME_S  # a sign-out must outlast its cookie, even on a server whose clock is behind
_COOKIE = re.compile(r"([0-9a-f]{32})\.([0-9]{1,12})\.[0-9a-f]{64}")


class SignIn(NamedTuple):
    id: str
    began_s: int
    token: str

    @classmethod
    def begin(cls, token: str, id: str | None = None) -> "SignIn":
        return cls(id or secrets.token_hex(16), int(time.time()), token)

    @classmethod
    def from_cookie(cls, cookie: str, tokens: Iterable[str]) -> "SignIn | None":
        """None unless one of the tokens has signed the cookie."""
        if not (parts := _COOKIE.fullmatch(cookie)):
            return None
        claimed = (cls(parts[1], int(parts[2]), token) for token in tokens)
        return next((one for one in claimed if hmac.compare_digest(one.cookie, cookie)), None)

    @property
    def cookie(self) -> str:
        """What a browser keeps in place of the token. It reads what the token reads, and cannot send."""
        claim = f"{self.id}.{self.began_s}"
        return f"{claim}.{digest(self.token, f'sign-in {claim}')}"


def digest(token: str, purpose: str) -> str:
    return hmac.new(as_bytes(token), as_bytes(purpose), "sha256").hexdigest()


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class SignIns:
    """Ends sign-ins, and knows which have ended on any server of the ledger."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store, self._ledger = store, ledger
        self._unrecorded: set[str] = set()
        self._retrying: asyncio.Task[None] | None = None

    async def first_lasting(self, sign_ins: Sequence[SignIn]) -> SignIn | None:
        """The first that has not ended. Raises LedgerError if the database cannot say."""
        young = [one for one in sign_ins if time.time() < one.began_s + LIFETIME_S and one.id not in self._unrecorded]
        if not young:
            return None
        ended = await run_in_threadpool(self._ledger.signed_out_among, [one.id for one in young])
        return next((one for one in young if one.id not in ended), None)

    async def end(self, sign_ins: Iterable[SignIn]) -> bool:
        """False if the database has not taken that yet. This process refuses them even so, and keeps trying."""
        ids = {one.id for one in sign_ins}
        self._unrecorded |= ids
        try:
            await self._record(ids)
        except LedgerError as error:
            logger.warning("A sign-out holds only on this server until the database takes it: %s", error)
            if self._retrying is None or self._retrying.done():
                self._retrying = asyncio.create_task(self._retry())
            return False
        return True

    async def _record(self, ids: set[str]) -> None:
        if ids:
            await run_in_threadpool(self._store.sign_out, ids, kept_s=_KEPT_S)
            self._unrecorded -= ids

    async def _retry(self) -> None:
        while self._unrecorded:
            await asyncio.sleep(RETRY_S)
            with suppress(LedgerError):
                await self._record(set(self._unrecorded))
