"""Fetching exports from the providers' admin APIs. The answers are read as saved pages would be."""

import json
import logging
import os
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

from msgspec.structs import replace
from urllib3 import PoolManager, ProxyManager, Retry, make_headers
from urllib3.exceptions import HTTPError, MaxRetryError
from urllib3.util import parse_url

from spanledger.ledger.errors import BadInput, LedgerError
from spanledger.ledger.reconciling.exports.anthropic import API_PRODUCTS
from spanledger.ledger.reconciling.exports.files import read_page
from spanledger.ledger.reconciling.exports.table import Page, checked_page, has_more
from spanledger.ledger.reconciling.limits import MAX_BYTES, MAX_PAGES
from spanledger.ledger.reconciling.lines import ACTIVITY, COST, DAY, DECISIONS, USAGE, Export, Interval, datetime_of
from spanledger.ledger.reports.parameters import is_loopback

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse  # urllib3 1.26 lacks this name

ATTEMPTS = 5
TIMEOUT_S = 60
FIRST_WAIT_S = 1.0
LONGEST_WAIT_S = 120
MAX_FETCHED_BYTES = 4 * MAX_BYTES

_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504, 529)
_GAVE_UP = f"That was the last of {ATTEMPTS} attempts."

_DAYS_PER_REQUEST = 31
MAX_DAYS = 400
OPENROUTER_DAYS = 30

_ANALYTICS_BETA = {"anthropic-beta": "analytics-usage-cost-2026-08-24"}
_ONLY_API_PRODUCTS = (
    "Anthropic was asked for its APIs, the Console and Claude Code. Seats such as chat are left out, and so is what it"
    " files under no product, such as code execution."
)


class FetchOptions(NamedTuple):
    """The days to fetch, the start of today, and whether the answers must be grouped by workspace or by key."""

    days: Interval
    today: int
    by_workspace: bool
    by_key: bool


class _Refused(BadInput):
    """The provider answered with a status that a retry would not change."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def fetch(provider: str, base_url: str | None, options: FetchOptions) -> list[Export]:
    if provider not in _APIS:
        raise BadInput(f"Usage can be fetched from {', '.join(_APIS)}, not from {provider!r}.")
    api, (start, end) = _APIS[provider], options.days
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
    return list(api.read(AdminClient(address, key, variable, headers), options))


class AdminClient:
    """Gets pages with an admin key, which goes to one address and into no message."""

    def __init__(self, base_url: str, key: str, key_variable: str, headers: Mapping[str, str]) -> None:
        if not (key.isascii() and key.isprintable()):
            raise BadInput(f"{key_variable} holds characters that no key has. Copy it again.")
        self._base_url, self._host = base_url.rstrip("/"), _checked_host(base_url)
        self._key, self._key_variable = key, key_variable
        self._headers = {"Accept": "application/json", "User-Agent": "spanledger", "Connection": "close", **headers}
        self._bytes_left = MAX_FETCHED_BYTES
        self._pool = _pool_for(base_url, self._host)

    def pages(self, path: str, query: Mapping[str, Any], headers: Mapping[str, str] | None = None) -> Iterator[Page]:
        cursors: list[str] = []
        while True:
            asked = urlencode({**query, "page": cursors[-1]} if cursors else query, doseq=True)
            with _kept_out_of_logs(self._key):
                page = self._page(path, self._get(path, asked, headers or {}))
            yield page
            if not has_more(page):
                return
            cursor = page.get("next_page")
            if not isinstance(cursor, str) or cursor in cursors or len(cursors) >= MAX_PAGES:
                raise LedgerError(f"{self._host} says that {path} has more pages, but they do not come to an end.")
            cursors.append(cursor)

    def _get(self, path: str, query: str, headers: Mapping[str, str]) -> bytes:
        address = f"{self._base_url}{path}?{query}".removesuffix("?")
        retry = _Retry(
            total=ATTEMPTS - 1, status_forcelist=_RETRIED_STATUSES, backoff_factor=FIRST_WAIT_S, raise_on_status=False
        )
        try:
            return self._download(path, address, {**self._headers, **headers}, retry)
        except HTTPError as error:
            problem = f"{self._host} cannot be reached: {self._without_key(str(_root_cause(error)))}."
            raise LedgerError(f"{problem} {_GAVE_UP}" if isinstance(error, MaxRetryError) else problem) from None

    def _download(self, path: str, address: str, headers: Mapping[str, str], retry: Retry) -> bytes:
        # A redirect would take the key along. A body that was preloaded or decompressed could have any size.
        options = {"redirect": False, "preload_content": False, "decode_content": False}
        with self._pool.urlopen("GET", address, headers=headers, retries=retry, **options) as answer:
            if not 200 <= answer.status < 300:
                raise self._failure(path, answer, retry)
            try:
                return answer.read(self._bytes_left + 1)
            except HTTPError as error:  # urllib3 retries by itself only until the headers have arrived
                retry = (answer.retries or retry).increment("GET", address, error=error)
        retry.sleep()
        return self._download(path, address, headers, retry)

    def _failure(self, path: str, answer: "BaseHTTPResponse", retry: Retry) -> LedgerError:
        problem = f"{self._host} answered {path} with status {answer.status}{self._stated_reason(answer)}"
        if answer.status not in _RETRIED_STATUSES:
            hint = f" Check that {self._key_variable} is an admin key." if answer.status in (401, 403) else ""
            return _Refused(f"{problem}.{hint}", answer.status)
        if (wait_s := retry.get_retry_after(answer) or 0) > LONGEST_WAIT_S:
            return LedgerError(f"{problem}, and asks to wait {wait_s:,.0f} seconds. Try again then.")
        return LedgerError(f"{problem}. {_GAVE_UP}")

    def _page(self, path: str, body: bytes) -> Page:
        self._bytes_left -= len(body)
        if self._bytes_left < 0:
            raise BadInput(f"The answers are larger than {MAX_FETCHED_BYTES // 2**20} MiB. Fetch a shorter period.")
        name = f"The answer of {self._host} to {path}"
        try:
            page = json.loads(body)
        except (ValueError, RecursionError):
            raise BadInput(f"{name} is not JSON. Check the base URL.") from None
        return checked_page(name, page)

    def _stated_reason(self, answer: "BaseHTTPResponse") -> str:
        if answer.status != 401:  # the message of a 401 quotes a part of the key
            with suppress(HTTPError, ValueError, LookupError, TypeError, RecursionError):
                return f" ({self._without_key(str(json.loads(answer.read(65_536))['error']['message']))[:300]})"
        return ""

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[the key]")


class _Retry(Retry):
    """urllib3's retry policy, changed where it would wait too little, wait too long or read too much."""

    RETRY_AFTER_STATUS_CODES = frozenset()  # or a 413 with Retry-After would be retried too

    def get_backoff_time(self) -> float:
        return super().get_backoff_time() or FIRST_WAIT_S  # urllib3 makes its first retry at once

    def parse_retry_after(self, retry_after: str) -> float:
        """The seconds to wait, or 0 to back off as usual. urllib3 would raise on a fraction, and cap a long wait."""
        with suppress(ValueError):
            return max(0.0, float(retry_after))
        with suppress(ValueError, OverflowError):
            return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
        return 0.0

    def increment(
        self, method: str | None = None, url: str | None = None, response: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Count a failed attempt. One that asks for more than `LONGEST_WAIT_S` is the last."""
        is_last = response and (self.get_retry_after(response) or 0) > LONGEST_WAIT_S
        remaining = Retry.increment(self.new(total=0) if is_last else self, method, url, response, *args, **kwargs)
        if response:
            response.close()  # or urllib3 would read the body to its end, however long
        return remaining


def _checked_host(base_url: str) -> str:
    try:
        url = urlsplit(base_url)
        is_usable = url.scheme in ("http", "https") and url.port != 0 and "@" not in url.netloc and not url.query
        is_usable &= (parse_url(base_url).host or "").strip("[]") == url.hostname  # urllib3 must read the same host
    except ValueError:
        is_usable = False
    if not (is_usable and url.hostname and base_url.isascii()):
        raise BadInput("The provider's base URL must look like https://host/path, with no user or query.")
    if url.scheme == "http" and not is_loopback(url.hostname):
        raise BadInput(f"An admin key is not sent to {url.hostname} unencrypted. Use an https address.")
    return url.hostname


def _pool_for(base_url: str, host: str) -> PoolManager:
    """Connect through the proxy that the environment names, which urllib3 does not look for by itself."""
    address, proxy = urlsplit(base_url), getproxies().get("https")
    tls = ssl.create_default_context() if address.scheme == "https" else None
    # A proxy could not reach loopback, and would see the key.
    if not proxy or is_loopback(host) or proxy_bypass(address.netloc):
        return PoolManager(timeout=TIMEOUT_S, ssl_context=tls)
    try:
        url = parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = make_headers(proxy_basic_auth=unquote(url.auth).encode().decode("latin-1")) if url.auth else None
        return ProxyManager(url._replace(auth=None).url, proxy_headers=login, timeout=TIMEOUT_S, ssl_context=tls)
    except ValueError:  # its message may quote the proxy's password
        raise BadInput("The proxy in HTTPS_PROXY must look like http://host:port or https://host:port.") from None


@contextmanager
def _kept_out_of_logs(key: str) -> Iterator[None]:
    """Drop urllib3's log records that hold the key. It logs a malformed answer, which may echo the request."""

    def is_safe(record: logging.LogRecord) -> bool:
        return key not in record.getMessage()

    loggers = [logging.getLogger(name) for name in ("urllib3.connection", "urllib3.connectionpool")]
    for logger in loggers:
        logger.addFilter(is_safe)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_safe)


def _root_cause(error: BaseException) -> BaseException:
    """The error of the socket or of TLS, without the layers that urllib3 has wrapped around it."""
    inner = (getattr(error, "reason", None), *error.args, error.__context__) if isinstance(error, HTTPError) else ()
    return next((_root_cause(one) for one in inner if isinstance(one, BaseException)), error)


def _fetch_openai(client: AdminClient, options: FetchOptions) -> Iterator[Export]:
    owners = ["project_id", "api_key_id"] if options.by_key else ["project_id"]
    for report, path, group_by in (
        ("completions", "/organization/usage/completions", ["model", "batch", "service_tier"]),
        (DECISIONS, "/organization/usage/decisions", ["model", "batch", "service_tier"]),
        ("embeddings", "/organization/usage/embeddings", ["model"]),
        (COST, "/organization/costs", ["line_item"]),
    ):
        times = {"start_time": options.days[0], "end_time": options.days[1], "bucket_width": "1d"}
        pages = client.pages(path, {**times, "limit": _DAYS_PER_REQUEST, "group_by[]": [*group_by, *owners]})
        yield _export("openai", path, report, options.days, pages)


def _fetch_anthropic(client: AdminClient, options: FetchOptions) -> list[Export]:
    """Try the Analytics API, and then the Admin API for organizations that the first is closed to."""
    try:
        return list(_anthropic_analytics(client, options))
    except _Refused as refusal:
        if refusal.status not in (400, 403, 404):
            raise
    return list(_anthropic_admin(client, options))


def _anthropic_analytics(client: AdminClient, options: FetchOptions) -> Iterator[Export]:
    owners = ["product", "workspace_id", *["api_key_id"] * options.by_key]
    start, end = options.days
    months = [(at, min(at + _DAYS_PER_REQUEST * DAY, end)) for at in range(start, end, _DAYS_PER_REQUEST * DAY)]
    for report, group_by in ((USAGE, ["model", "service_tier"]), (COST, ["model", "cost_type", "token_type"])):
        path = f"/v1/organizations/analytics/{report}"
        query = {"beta": "true", "time_bucket_width": "1d", "limit": 1000, "group_by[]": [*group_by, *owners]}
        query["products[]"] = API_PRODUCTS
        pages = (
            page for days in months for page in client.pages(path, _anthropic_range(days) | query, _ANALYTICS_BETA)
        )
        yield replace(_export("anthropic", path, report, options.days, pages), notes=(_ONLY_API_PRODUCTS,))


def _anthropic_admin(client: AdminClient, options: FetchOptions) -> Iterator[Export]:
    query = {**_anthropic_range(options.days), "bucket_width": "1d", "limit": _DAYS_PER_REQUEST}
    path, group_by = "/v1/organizations/usage_report/messages", ["model", "service_tier", "workspace_id", "api_key_id"]
    usage = _export("anthropic", path, USAGE, options.days, client.pages(path, {**query, "group_by[]": group_by}))
    if options.by_key:
        yield replace(usage, notes=("Anthropic's Admin API has no costs by key, so only tokens were compared.",))
        return
    yield usage
    path, group_by = "/v1/organizations/cost_report", ["description", "workspace_id"]
    yield _export("anthropic", path, COST, options.days, client.pages(path, {**query, "group_by[]": group_by}))


def _fetch_openrouter(client: AdminClient, options: FetchOptions) -> Iterator[Export]:
    limit = f"OpenRouter's API has only the last {OPENROUTER_DAYS} completed UTC days"
    start, end = max(options.days[0], options.today - OPENROUTER_DAYS * DAY), min(options.days[1], options.today)
    if start >= end:
        raise BadInput(f"{limit}. For other days, download the CSV from its activity page.")
    if options.by_key:
        raise BadInput("OpenRouter's API does not name keys. Download the CSV from its activity page, which does.")
    pages = client.pages("/activity", {"group_by": "workspace"} if options.by_workspace else {})
    export = _export("openrouter", "/activity", ACTIVITY, (start, end), pages)
    yield replace(export, notes=(f"{limit}, so earlier ones were not compared.",) if start > options.days[0] else ())


def _export(provider: str, path: str, report: str, days: Interval, pages: Iterable[Page]) -> Export:
    """Read all pages as one export, so that its grouping shows even where a page has only nulls."""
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


def _anthropic_range(days: Interval) -> dict[str, object]:
    start, end = (f"{datetime_of(time):%Y-%m-%dT%H:%M:%SZ}" for time in days)
    return {"starting_at": start, "ending_at": end}


class _AdminApi(NamedTuple):
    base_url: str
    key_variables: tuple[str, ...]
    read: Callable[[AdminClient, FetchOptions], Iterable[Export]]


_APIS = {
    "openai": _AdminApi("https://api.openai.com/v1", ("OPENAI_ADMIN_KEY",), _fetch_openai),
    "anthropic": _AdminApi(
        "https://api.anthropic.com", ("ANTHROPIC_ADMIN_KEY", "ANTHROPIC_ADMIN_API_KEY"), _fetch_anthropic
    ),
    "openrouter": _AdminApi("https://openrouter.ai/api/v1", ("OPENROUTER_MANAGEMENT_KEY",), _fetch_openrouter),
}
