"""A bill as Anthropic's Console, its Admin API and its Analytics API give it."""

from datetime import timedelta

from tests.support.billing.bill import KINDS, as_csv, midnight

_COUNTS = (
    "usage_input_tokens_no_cache,usage_input_tokens_cache_write_5m,usage_input_tokens_cache_write_1h,"
    "usage_input_tokens_cache_read,usage_output_tokens,web_search_count"
)
_USAGE = "usage_date_utc,model_version,api_key,workspace,usage_type"
USAGE_HEADERS = {
    "2025-06": f"{_USAGE},{_COUNTS}",
    "2025-12": f"{_USAGE},context_window,{_COUNTS}",
    "2026-04": f"{_USAGE},context_window,{_COUNTS},inference_geo,speed",
}
_COSTS = "usage_date_utc,model,workspace,api_key,usage_type,context_window,token_type,cost_usd"
COST_HEADERS = {
    "2024": "usage_date_utc,model,usage_type,token_type,cost_usd",
    "2025-12": f"{_COSTS},cost_type",
    "2026-02": f"{_COSTS},cost_type,inference_geo,speed",
    "2026-05": f"{_COSTS},list_price_usd,cost_type,inference_geo,speed",
    "2026-08": f"{_COSTS},list_price_usd,cost_type,inference_geo,speed,api_key_id,api_key_status",
}

_DISPLAY_NAMES = {"claude-sonnet-4-5-20250929": "Claude Sonnet 4.5", "claude-haiku-4-5-20251001": "Claude Haiku 4.5"}
_IN_CONSOLE = dict(zip(KINDS, ("input_no_cache", "input_cache_read", "input_cache_write_5m", "output"), strict=True))
_IN_API = {
    "input": "uncached_input_tokens",
    "cache_read": "cache_read_input_tokens",
    "cache_write": "cache_creation.ephemeral_5m_input_tokens",
    "output": "output_tokens",
}


def console_usage(bill, header=USAGE_HEADERS["2026-04"]):
    rows = []
    for first, group in bill.of(seller="anthropic").by("day", "model", "owner"):
        counts = (*map(group.tokens, ("input", "cache_write")), 0, *map(group.tokens, ("cache_read", "output")))
        row = dict(zip(_COUNTS.split(","), (*counts, group.searches), strict=True))
        rows.append(row | _console_row(first) | {"model_version": first.model, "usage_type": "standard"})
    return as_csv(header, rows)


def console_costs(bill, header=COST_HEADERS["2026-08"]):
    rows = []
    for first, group in bill.of(seller="anthropic").by("day", "model", "owner"):
        for kind in filter(group.usd, (*KINDS, "searches")):
            row = _console_row(first) | {"model": _DISPLAY_NAMES[first.model], "usage_type": "message"}
            row |= {"cost_usd": f"{group.usd(kind):.2f}", "list_price_usd": f"{group.usd(kind) / first.share:.2f}"}
            what = {"token_type": _IN_CONSOLE.get(kind, "--"), "cost_type": "token" if kind in KINDS else "web_search"}
            rows.append(row | what)
    return as_csv(header, rows)


def admin_buckets(bill, report, days, group_by=None):
    group_by = ("model", "description") if group_by is None else group_by
    return [{**_times(day), "results": _results(bill, report, day, group_by)} for day in days]


def analytics_rows(bill, report, days, group_by=("model", "cost_type", "token_type")):
    rows = []
    for day in days:
        for result in _results(bill, report, day, group_by, requests=True):
            group = {name: result.pop(name, None) for name in ("model", "workspace_id", "api_key_id", "product")}
            if report == "cost":
                group |= {name: result.pop(name) for name in ("cost_type", "token_type")}
            rows.append({**_times(day), "group": group, report: result})
    return rows


def page(data, next_page=None, **more):
    return {"data": data, "has_more": next_page is not None, "next_page": next_page, **more}


def _console_row(request):
    owners = {"workspace": request.owner.title(), "api_key": f"{request.owner} production"}
    owners |= {"api_key_id": f"apikey_{request.owner}", "api_key_status": "active"}
    return {"usage_date_utc": request.day, "context_window": "≤ 200k", "inference_geo": "not_available", **owners}


def _times(day):
    return {"starting_at": f"{day}T00:00:00Z", "ending_at": f"{midnight(day) + timedelta(days=1):%Y-%m-%d}T00:00:00Z"}


def _results(bill, report, day, group_by, *, requests=False):
    by_model = bool({"model", "description"} & set(group_by))
    names = ["model"] * by_model + ["owner"] * bool({"workspace_id", "api_key_id"} & set(group_by))
    names += ["product"] * ("product" in group_by)
    results = []
    for first, group in bill.of(seller="anthropic", day=day).by(*names):
        owners = {"workspace_id": f"wrkspc_{first.owner}", "api_key_id": f"apikey_{first.owner}"}
        keys = {name: value if name in group_by else None for name, value in owners.items()}
        keys |= {"product": first.product} if "product" in group_by else {}
        keys["model"] = first.model if by_model else None
        if report == "usage":
            totals = {"requests": len(group), "total_tokens": group.tokens(*KINDS)} if requests else {}
            results.append(keys | _usage(group) | totals)
        elif not by_model:
            results.append(keys | _cost(group, None, None, None))
        else:
            results += [keys | _cost(group, kind, "tokens", _IN_API[kind]) for kind in filter(group.usd, KINDS)]
            results += [keys | _cost(group, "searches", "web_search", None) | {"model": None}] * bool(group.searches)
    return results


def _usage(group):
    return {
        **{_IN_API[kind]: group.tokens(kind) for kind in ("input", "cache_read", "output")},
        "cache_creation": {"ephemeral_5m_input_tokens": group.tokens("cache_write"), "ephemeral_1h_input_tokens": 0},
        "server_tool_use": {"web_search_requests": group.searches},
    }


def _cost(group, kind, cost_type, token_type):
    cents = group.usd(kind) * 100
    amounts = {"amount": f"{cents:f}", "list_amount": f"{cents / group[0].share:f}", "currency": "USD"}
    return {**amounts, "cost_type": cost_type, "token_type": token_type}
