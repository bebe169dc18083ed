"""Reading the exports from the providers' APIs. The answers are read as saved pages would be."""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

from msgspec.structs import replace

from spanledger.ledger.errors import BadInput, LedgerError
from spanledger.ledger.reconciling.exports.files import read_page
from spanledger.ledger.reconciling.exports.table import Page, checked_page, has_more
from spanledger.ledger.reconciling.limits import MAX_BYTES, MAX_PAGES
from spanledger.ledger.reconciling.lines import ACTIVITY, COST, DAY, USAGE, Export, Span, moment_of
from spanledger.ledger.reports.parameters import is_loopback

ATTEMPTS = 5
TIMEOUT_S = 60
FIRST_WAIT_S = 1.0
LONGEST_WAIT_S = 120
MAX_FETCHED_BYTES = 4 * MAX_BYTES

_WORTH_A_RETRY = (408, 429, 500, 502, 503, 504, 529)

DAYS_A_REQUEST = 31
MAX_DAYS = 400
OPENROUTER_DAYS = 30

_ANALYTICS_BETA = {"anthropic-beta": "analytics-usage-cost-2026-08-24"}


class Refused(BadInput):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _NoRedirects(HTTPRedirectHandler):
    """A redirect would take the key along."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Client:
    """Asks with an admin key, which goes to one address and into no message."""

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


class Wanted(NamedTuple):
    days: Span
    today: int
    by_workspace: bool
    by_key: bool


def fetch(provider: str, base_url: str | None, wanted: Wanted) -> list[Export]:
    if provider not in _APIS:
        raise BadInput(f"Usage can be fetched from {', '.join(_APIS)}, not from {provider!r}.")
    api, (start, end) = _APIS[provider], wanted.days
    if not 0 < end - start <= MAX_DAYS * DAY:
        raise BadInput(f"since must lie in the past, and at most {MAX_DAYS} days before until.")
    variable = next((name for name in api.key_variables if os.environ.get(name, "").strip()), None)
    if variable is None:
        raise BadInput(f"Set {api.key_variables[0]} to an admin key. An ordinary API key cannot read usage.")
    key = os.environ[variable].strip()
    headers = {"Authorization": f"Bearer {key}"}
    if provider == "anthropic":
        headers = {"x-api-key": key, "anthropic-version": "2023-06-01"}
    address = base_url or os.environ.get(f"{provider.upper()}_BASE_URL") or api.base_url
    return list(api.read(Client(address, key, variable, headers), wanted))


def _openai(client: Client, wanted: Wanted) -> Iterator[Export]:
    owners = ["project_id", "api_key_id"] if wanted.by_key else ["project_id"]
    for report, path, group_by in (
        ("completions", "/organization/usage/completions", ["model", "batch", "service_tier"]),
        ("embeddings", "/organization/usage/embeddings", ["model"]),
        (COST, "/organization/costs", ["line_item"]),
    ):
        times = {"start_time": wanted.days[0], "end_time": wanted.days[1], "bucket_width": "1d"}
        pages = client.pages(path, {**times, "limit": DAYS_A_REQUEST, "group_by[]": [*group_by, *owners]})
        yield _export("openai", path, report, wanted.days, pages)


def _anthropic(client: Client, wanted: Wanted) -> list[Export]:
    """The Analytics API is closed to some organizations, and those have the Admin API."""
    try:
        return list(_anthropic_analytics(client, wanted))
    except Refused as refusal:
        if refusal.status not in (400, 403, 404):
            raise
    return list(_anthropic_admin(client, wanted))


def _anthropic_analytics(client: Client, wanted: Wanted) -> Iterator[Export]:
    owners = ["workspace_id", "api_key_id"] if wanted.by_key else ["workspace_id"]
    start, end = wanted.days
    months = [(at, min(at + DAYS_A_REQUEST * DAY, end)) for at in range(start, end, DAYS_A_REQUEST * DAY)]
    for report, group_by in ((USAGE, ["model", "service_tier"]), (COST, ["model", "cost_type", "token_type"])):
        path = f"/v1/organizations/analytics/{report}"
        query = {"beta": "true", "time_bucket_width": "1d", "limit": 1000, "group_by[]": [*group_by, *owners]}
        pages = (page for days in months for page in client.pages(path, _range(days) | query, _ANALYTICS_BETA))
        yield _export("anthropic", path, report, wanted.days, pages)


def _anthropic_admin(client: Client, wanted: Wanted) -> Iterator[Export]:
    query = {**_range(wanted.days), "bucket_width": "1d", "limit": DAYS_A_REQUEST}
    path, group_by = "/v1/organizations/usage_report/messages", ["model", "service_tier", "workspace_id", "api_key_id"]
    usage = _export("anthropic", path, USAGE, wanted.days, client.pages(path, {**query, "group_by[]": group_by}))
    if wanted.by_key:
        yield replace(usage, notes=("Anthropic's Admin API has no costs by key, so only tokens were compared.",))
        return
    yield usage
    path, group_by = "/v1/organizations/cost_report", ["description", "workspace_id"]
    yield _export("anthropic", path, COST, wanted.days, client.pages(path, {**query, "group_by[]": group_by}))


def _openrouter(client: Client, wanted: Wanted) -> Iterator[Export]:
    limit = f"OpenRouter's API has only the last {OPENROUTER_DAYS} completed UTC days"
    start, end = max(wanted.days[0], wanted.today - OPENROUTER_DAYS * DAY), min(wanted.days[1], wanted.today)
    if start >= end:
        raise BadInput(f"{limit}. For other days, download the CSV from its activity page.")
    if wanted.by_key:
        raise BadInput("OpenRouter's API does not name keys. Download the CSV from its activity page, which does.")
    pages = client.pages("/activity", {"group_by": "workspace"} if wanted.by_workspace else {})
    export = _export("openrouter", "/activity", ACTIVITY, (start, end), pages)
    yield replace(export, notes=(f"{limit}, so earlier ones were not compared.",) if start > wanted.days[0] else ())


def _export(provider: str, path: str, report: str, days: Span, pages: Iterable[Page]) -> Export:
    """All pages are read as one, so that what they are grouped by shows even where a page has only nulls."""
    whole: Page = {"data": []}
    for page in pages:
        whole["data"] += page["data"]
        whole.setdefault("data_refreshed_at", page.get("data_refreshed_at"))
    exports = list(read_page(path, whole))
    if any(export.lines and (export.provider, export.report) != (provider, report) for export in exports):
        raise BadInput(f"The answer to {path} is not what {provider} gives there. Check the base URL.")
    lines = [line for export in exports for line in export.lines if days[0] <= line.start < days[1]]
    first = exports[0]
    return Export(path, provider, "fetched", report, lines, days, first.label_names, refreshed_at=first.refreshed_at)


def _range(days: Span) -> dict[str, object]:
    start, end = (f"{moment_of(time):%Y-%m-%dT%H:%M:%SZ}" for time in days)
    return {"starting_at": start, "ending_at": end}


class _Api(NamedTuple):
    base_url: str
    key_variables: tuple[str, ...]
    read: Callable[[Client, Wanted], Iterable[Export]]


_APIS = {
    "openai": _Api("https://api.openai.com/v1", ("OPENAI_ADMIN_KEY",), _openai),
    "anthropic": _Api("https://api.anthropic.com", ("ANTHROPIC_ADMIN_KEY", "ANTHROPIC_ADMIN_API_KEY"), _anthropic),
    "openrouter": _Api("https://openrouter.ai/api/v1", ("OPENROUTER_MANAGEMENT_KEY",), _openrouter),
}
