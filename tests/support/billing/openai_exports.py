"""A bill as OpenAI's API and dashboard give it."""

import json
from datetime import UTC, datetime

from tests.support.billing.bill import KINDS, Requests, as_csv, midnight

TIMES = "start_time,end_time,start_time_iso,end_time_iso"
_USAGE = f"{TIMES},project_id,num_model_requests,user_id,api_key_id,model,batch,service_tier"
_COUNTS = "input_tokens,output_tokens,input_cached_tokens"
_MODALITIES = (
    "input_uncached_tokens,input_text_tokens,output_text_tokens,input_cached_text_tokens,input_audio_tokens,"
    "input_cached_audio_tokens,output_audio_tokens,input_image_tokens,input_cached_image_tokens,output_image_tokens"
)
_LIFETIMES = "input_cache_write_30m_tokens,input_cache_write_12h_tokens"
USAGE_HEADERS = {
    "2025-10": f"{_USAGE},{_COUNTS},{_MODALITIES}",
    "2026-07": f"{_USAGE},{_COUNTS},input_cache_write_tokens,{_MODALITIES}",
    "2026-08": f"{_USAGE},compute_units,{_COUNTS},input_cache_write_tokens,{_MODALITIES}",
    "2026-10": f"{_USAGE},{_COUNTS},input_cache_write_tokens,{_LIFETIMES},{_MODALITIES},api_source",
}
_COSTS = (
    f"{TIMES},amount_value,amount_currency,quantity,quantity_unit,line_item,user_id,api_key_id,project_id,"
    "organization_id,project_name,organization_name,user_email"
)
COST_HEADERS = {
    "2025-10": f"{TIMES},amount_value,amount_currency,line_item,project_id,organization_id,organization_name",
    "2026-08": _COSTS,
    "2026-09": f"{_COSTS},api_source",
}
EMAIL = "accounts@shop.example"

_LINE_ITEMS = dict(zip(KINDS, ("input", "cached input", "cache writes", "output"), strict=True))
_TOKEN_TYPES = dict(zip(KINDS, ("input", "input_cached", "input_cache_write_30m", "output"), strict=True))
_BY_DEFAULT = {"completions": ("model",), "decisions": ("model",), "embeddings": ("model",), "costs": ("line_item",)}


def buckets(bill, report, days, group_by=None):
    group_by = _BY_DEFAULT[report] if group_by is None else group_by
    names = ["owner"] * bool({"project_id", "api_key_id"} & set(group_by))
    names += ["model"] * bool({"model", "line_item"} & set(group_by))
    found = []
    for day in days:
        requests = bill.of(seller="openai", day=day)
        if report != "costs":
            requests = Requests(one for one in requests if _report_of(one) == report)
        results = [
            result | _owners(first, group_by)
            for first, group in requests.by(*names)
            for result in (
                _costs(first, group, group_by) if report == "costs" else _usage(first, group, report, group_by)
            )
        ]
        start = int(midnight(day).timestamp())
        found.append({"object": "bucket", "start_time": start, "end_time": start + 86_400, "results": results})
    return found


def page(some_buckets, next_page=None):
    return {"object": "page", "data": some_buckets, "has_more": next_page is not None, "next_page": next_page}


def json_download(some_buckets):
    return json.dumps({"object": "list", "data": [bucket | _iso_times(bucket) for bucket in some_buckets]}, indent=2)


def csv_download(header, some_buckets):
    rows = []
    for bucket in some_buckets:
        rows += [bucket | _iso_times(bucket, zone="") | _cells(result) for result in bucket["results"]]
        rows += [] if bucket["results"] else [bucket | _iso_times(bucket)]
    return as_csv(header, rows)


def cost_result(line_item, usd, **more):
    amount = {"value": float(usd), "currency": "usd"}
    return {"object": "organization.costs.result", "amount": amount, "line_item": line_item, **more}


def _report_of(request):
    return (
        "embeddings"
        if "embedding" in request.model
        else "decisions"
        if request.product == "decisions"
        else "completions"
    )


def _owners(request, group_by):
    owners = {"project_id": f"proj_{request.owner.title()}1", "api_key_id": f"key_{request.owner}"}
    return {name: value if name in group_by else None for name, value in owners.items()}


def _usage(first, group, report, group_by):
    result = {
        "object": f"organization.usage.{report}.result",
        "model": first.model if "model" in group_by else None,
        "num_model_requests": len(group),
        "input_tokens": group.input_tokens,
    }
    if report != "embeddings":
        result |= dict.fromkeys(f"{_LIFETIMES},{_MODALITIES}".split(","), 0)
        result |= dict.fromkeys(("output_tokens", "output_text_tokens"), group.tokens("output"))
        result |= dict.fromkeys(("input_uncached_tokens", "input_text_tokens"), group.tokens("input"))
        result |= dict.fromkeys(("input_cached_tokens", "input_cached_text_tokens"), group.tokens("cache_read"))
        result["input_cache_write_tokens"] = group.tokens("cache_write")
        result["batch"] = False if "batch" in group_by else None
        result["service_tier"] = "default" if "service_tier" in group_by else None
    yield result


def _costs(first, group, group_by):
    if "line_item" not in group_by:
        yield cost_result(None, group.usd())
        return
    for kind in filter(group.tokens, KINDS):
        item = first.model if "embedding" in first.model else f"{first.model}, {_LINE_ITEMS[kind]}"
        measured = {"quantity": group.tokens(kind), "quantity_unit": "tokens"}
        yield cost_result(item, group.usd(kind), **measured, model=first.model, token_type=_TOKEN_TYPES[kind])
    if group.searches:
        yield cost_result("web search tool calls", group.usd("searches"))


def _iso_times(bucket, zone="+00:00"):
    moments = {name: datetime.fromtimestamp(bucket[name], UTC) for name in ("start_time", "end_time")}
    return {f"{name}_iso": f"{moment:%Y-%m-%dT%H:%M:%S}{zone}" for name, moment in moments.items()}


def _cells(result):
    cells = {name: float(value) if type(value) is int else value for name, value in result.items()}
    if amount := result.get("amount"):
        cells |= {"amount_value": f"{amount['value']:.36f}", "amount_currency": amount["currency"]}
        cells |= {"organization_id": "org-1", "organization_name": "Corner Shop, Ltd", "user_email": EMAIL}
        cells["project_name"] = (result.get("project_id") or "")[5:-1]
    return cells
