"""Asking a provider's API with an admin key, which goes to one address and into no message."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

from spanledger.ledger.errors import BadInput, LedgerError
from spanledger.ledger.reconciling.exports.json_pages import Page, checked_page, has_more
from spanledger.ledger.reconciling.limits import MAX_BYTES, MAX_PAGES
from spanledger.ledger.reports.parameters import is_loopback

ATTEMPTS = 5
TIMEOUT_S = 60
FIRST_WAIT_S = 1.0
LONGEST_WAIT_S = 120
MAX_FETCHED_BYTES = 4 * MAX_BYTES

_WORTH_A_RETRY = (408, 429, 500, 502, 503, 504, 529)


class Refused(BadInput):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _NoRedirects(HTTPRedirectHandler):
    """A redirect would take the key along."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Client:
    def __init__(self, base_url: str, key: str, key_variable: str, headers: Mapping[str, str]) -> None:
        if not (key.isascii() and key.isprintable()):
            raise BadInput(f"{key_variable} holds characters that no key has. Copy it again.")
        self._base_url, self._host = base_url.rstrip("/"), _checked_host(base_url)
        self._key, self._key_variable = key, key_variable
        self._headers = {"Accept": "application/json", "User-Agent": "spanledger", **headers}
        self._room = MAX_FETCHED_BYTES
        # A proxy could not reach loopback, and would see the key.
        self._opener = build_opener(_NoRedirects, ProxyHandler({} if is_loopback(self._host) else None))

    def pages(self, path: str, query: Mapping[str, Any], headers: Mapping[str, str] | None = None) -> Iterator[Page]:
        cursors: list[str] = []
        while True:
            page = self._get(path, {**query, "page": cursors[-1]} if cursors else query, headers or {})
            yield page
            if not has_more(page):
                return
            cursor = page.get("next_page")
            if not isinstance(cursor, str) or cursor in cursors or len(cursors) >= MAX_PAGES:
                raise LedgerError(f"{self._host} says that {path} has more pages, but they do not come to an end.")
            cursors.append(cursor)

    def _get(self, path: str, query: Mapping[str, Any], headers: Mapping[str, str]) -> Page:
        address = f"{self._base_url}{path}?{urlencode(query, doseq=True)}".removesuffix("?")
        request = Request(address, headers={**self._headers, **headers})
        for attempt in range(ATTEMPTS):
            wait_s = FIRST_WAIT_S * 2**attempt
            try:
                with self._opener.open(request, timeout=TIMEOUT_S) as answer:
                    return self._page(path, answer.read(self._room + 1))
            except HTTPError as error:
                with error:
                    problem = f"{self._host} answered {path} with status {error.code}{self._reason(error)}"
                if error.code not in _WORTH_A_RETRY:
                    hint = f" Check that {self._key_variable} is an admin key." if error.code in (401, 403) else ""
                    raise Refused(f"{problem}.{hint}", error.code) from None
                wait_s = _seconds_asked_for(error.headers.get("Retry-After"), wait_s)
            except (OSError, HTTPException) as error:
                problem = f"{self._host} cannot be reached: {self._without_key(str(getattr(error, 'reason', error)))}"
            if wait_s > LONGEST_WAIT_S:
                raise LedgerError(f"{problem}, and asks to wait {wait_s:,.0f} seconds. Try again then.")
            if attempt < ATTEMPTS - 1:
                time.sleep(wait_s)
        raise LedgerError(f"{problem}. That was the last of {ATTEMPTS} attempts.")

    def _page(self, path: str, body: bytes) -> Page:
        self._room -= len(body)
        if self._room < 0:
            raise BadInput(f"The answers are larger than {MAX_FETCHED_BYTES // 2**20} MiB. Fetch a shorter period.")
        name = f"The answer of {self._host} to {path}"
        try:
            page = json.loads(body)
        except (ValueError, RecursionError):
            raise BadInput(f"{name} is not JSON. Check the base URL.") from None
        return checked_page(name, page)

    def _reason(self, error: HTTPError) -> str:
        if error.code != 401:  # that message quotes a part of the key
            with suppress(OSError, HTTPException, ValueError, LookupError, TypeError, RecursionError):
                return f" ({self._without_key(str(json.loads(error.read(65_536))['error']['message']))[:300]})"
        return ""

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[the key]")


def _checked_host(base_url: str) -> str:
    try:
        url = urlsplit(base_url)
        is_usable = url.scheme in ("http", "https") and url.port != 0 and "@" not in url.netloc and not url.query
    except ValueError:
        is_usable = False
    if not (is_usable and url.hostname and base_url.isascii()):
        raise BadInput("The provider's base URL must look like https://host/path, with no user or query.")
    if url.scheme == "http" and not is_loopback(url.hostname):
        raise BadInput(f"An admin key is not sent to {url.hostname} unencrypted. Use an https address.")
    return url.hostname


def _seconds_asked_for(retry_after: str | None, default: float) -> float:
    with suppress(ValueError):
        return max(0.0, float(retry_after or ""))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after or "").timestamp() - time.time())
    return default
