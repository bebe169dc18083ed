"""What to ask each provider for. The answers are read as saved pages would be."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from spanledger.ledger.errors import BadInput
from spanledger.ledger.reconciling.exports.files import read_page
from spanledger.ledger.reconciling.exports.json_pages import Page
from spanledger.ledger.reconciling.fetching.client import Client, Refused
from spanledger.ledger.reconciling.lines import ACTIVITY, COST, DAY, USAGE, Export, Span, moment_of

DAYS_A_REQUEST = 31
MAX_DAYS = 400
OPENROUTER_DAYS = 30

_ANALYTICS_BETA = {"anthropic-beta": "analytics-usage-cost-2026-08-24"}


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
