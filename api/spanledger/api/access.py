"""Who may read and who may send."""

import hmac
import os
from dataclasses import dataclass
from itertools import combinations
from typing import Literal
from urllib.parse import urlsplit

from spanledger.ledger.errors import BadInput
from spanledger.ledger.reports.parameters import is_loopback

Reading = Literal["all", "figures"]

_VARIABLES = ("SPANLEDGER_TOKEN", "SPANLEDGER_INGEST_TOKEN", "SPANLEDGER_FIGURES_TOKEN")


@dataclass(frozen=True)
class Access:
    token: str | None = None
    ingest_token: str | None = None
    figures_token: str | None = None
    any_host: bool = False
    """Without a token, answer to every Host header and not only to loopback names."""

    @classmethod
    def from_environment(cls, *, host: str, no_auth: bool) -> "Access":
        tokens = {name: os.environ.get(name, "").strip() or None for name in _VARIABLES}
        for one, other in combinations(_VARIABLES, 2):
            if tokens[one] and tokens[one] == tokens[other]:
                raise BadInput(f"{other} must differ from {one}, or it would allow more than it should.")
        if not (any(tokens.values()) or no_auth or is_loopback(host)):
            raise BadInput(
                f"Listening on {host!r} would show the ledger to the network. Set SPANLEDGER_TOKEN, or pass --no-auth."
            )
        token, ingest_token, figures_token = tokens.values()
        return cls(token, ingest_token, figures_token, any_host=no_auth and not is_loopback(host))

    @property
    def is_open(self) -> bool:
        return not (self.has_readers or self.ingest_token)

    @property
    def has_readers(self) -> bool:
        return bool(self.token or self.figures_token)

    def cookie_name(self, host: str) -> str:
        """A browser has one set of cookies for all the ports of a host, so each server needs a name of its own."""
        return f"spanledger-{_digest(self.token or self.figures_token, f'cookie name {host.lower()}')[:12]}"

    def reading_by_token(self, given: str | None) -> Reading | None:
        return "all" if _same(given, self.token) else "figures" if _same(given, self.figures_token) else None

    def reading_by_cookie(self, given: str) -> Reading | None:
        tokens = (token for token in (self.token, self.figures_token) if token and _same(given, cookie_for(token)))
        return self.reading_by_token(next(tokens, None))

    def reading(self, authorization: str | None) -> Reading | None:
        return "all" if self.is_open else self.reading_by_token(_bearer(authorization))

    def may_send(self, authorization: str | None) -> bool:
        given = _bearer(authorization)
        return self.is_open or _same(given, self.token) or _same(given, self.ingest_token)

    def trusts_host(self, host_header: str) -> bool:
        """A foreign page can point its own name at 127.0.0.1, but cannot make the browser send a loopback name."""
        if not self.is_open or self.any_host:
            return True
        try:
            return is_loopback(urlsplit(f"//{host_header}").hostname or "")
        except ValueError:
            return False


def cookie_for(token: str) -> str:
    """What a browser keeps in place of a token. It reads what the token reads, and cannot send."""
    return _digest(token, "spanledger page")


def _digest(token: str | None, purpose: str) -> str:
    return hmac.new(_bytes(token or ""), _bytes(purpose), "sha256").hexdigest()


def _bearer(authorization: str | None) -> str | None:
    scheme, _, credentials = (authorization or "").partition(" ")
    return credentials.strip() if scheme.lower() == "bearer" else None


def _same(given: str | None, secret: str | None) -> bool:
    return bool(given and secret and hmac.compare_digest(_bytes(given), _bytes(secret)))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
