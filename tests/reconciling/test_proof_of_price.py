"""Bills whose lines speak against the price that their sums suggest. A request lists at $0.045 on MINI."""

from decimal import Decimal

import pytest

from tests.support.billing import anthropic_exports as anthropic
from tests.support.billing import openrouter_exports as openrouter
from tests.support.billing.bill import as_csv, midnight
from tests.support.billing.recorded import DAYS, ROUTED, SONNET, bill_of, billed
from tests.support.provider import Usage

OFF = Decimal("0.8")


def row_of(request, **cells):
    start = int(midnight(request.day).timestamp())
    return {"start_time": start, "end_time": start + 86_400, "project_id": request.owner, **cells}


def usage_csv(bill, *, by_project=True):
    rows = [
        row_of(one, model=one.model, input_tokens=one.usage.input_tokens, output_tokens=one.usage.output_tokens)
        | {"input_cached_tokens": 0}
        for one in bill
    ]
    return as_csv(
        "start_time,end_time,model,input_tokens,output_tokens,input_cached_tokens" + ",project_id" * by_project, rows
    )


def costs_csv(bill, *, quantities=False):
    rows = [
        row_of(one, amount_value=one.usd(kind), line_item=f"{one.model}, {kind}", quantity=one.tokens(kind))
        | {"quantity_unit": "tokens"}
        for one in bill
        for kind in ("input", "output")
    ]
    return as_csv(
        "start_time,end_time,amount_value,line_item,project_id" + ",quantity,quantity_unit" * quantities, rows
    )


def advice(found):
    (cause,) = found.causes
    assert cause.commands == []
    return cause.verdict, cause.next_step


@pytest.mark.parametrize(("owner", "quantities"), [("shop", True), ("lab", True), ("lab", False)])
def test_costs_of_calls_that_the_usage_lacks_are_missing_calls(owner, quantities, record, reconcile):
    record(*(ours := [billed(day=day) for day in (0, 1)]))
    bill = [*ours, *(billed(day=day, owner=owner) for day in (0, 1))]
    found = reconcile(usage_csv(ours), costs_csv(bill, quantities=quantities))
    assert (advice(found)[0], found.shortfall_usd) == ("calls_missing", 0.09)


@pytest.mark.parametrize(("owner", "quantities"), [("shop", True), ("lab", False)])
def test_costs_that_lack_some_of_the_usage_are_no_discount(owner, quantities, record, reconcile):
    charged = [billed(day=day) for day in (0, 1)]
    record(*(bill := [*charged, *(billed(day=day, owner=owner) for day in (0, 1))]))
    assert "cannot be paired" in advice(reconcile(usage_csv(bill), costs_csv(charged, quantities=quantities)))[1]


@pytest.mark.parametrize(
    ("by_project", "quantities", "words"),
    [(True, False, "their average"), (False, True, "their average"), (False, False, "grouped in the same way")],
)
def test_projects_with_different_rates_are_not_averaged(by_project, quantities, words, record, reconcile):
    record(*(bill := [one for day in (0, 1) for one in (billed(day=day, share=OFF), billed(day=day, owner="lab"))]))
    assert words in advice(reconcile(usage_csv(bill, by_project=by_project), costs_csv(bill, quantities=quantities)))[1]


def test_projects_with_one_rate_prove_it(record, reconcile):
    record(*(bill := [billed(share=OFF, owner=owner) for owner in ("shop", "lab")]))
    assert "--discount 20%" in reconcile(usage_csv(bill), costs_csv(bill)).causes[0].commands[0]


def test_requests_with_different_rates_are_not_averaged(record, reconcile):
    days = [(day, Usage(100_000, 10_000 * (day + 1))) for day in range(3)]
    record(*(bill := bill_of(*(billed(ROUTED, *day, share=share) for day in days for share in (OFF, 1)))))
    assert "their average" in advice(reconcile(openrouter.requests_csv(bill)))[1]


def test_regions_with_different_rates_are_not_averaged(record, reconcile):
    shares = {"shop": Decimal(1), "lab": Decimal("1.1")}
    record(*(bill := bill_of(*(billed(SONNET, day, owner=one, share=shares[one]) for one in shares for day in (0, 1)))))
    reports = [anthropic.admin_buckets(bill, one, DAYS, ("model", "workspace_id")) for one in ("usage", "cost")]
    for result in (result for buckets in reports for bucket in buckets for result in bucket["results"]):
        result["inference_geo"] = "us" if result.pop("workspace_id") == "wrkspc_lab" else "global"
    assert "their average" in advice(reconcile(*map(anthropic.page, reports)))[1]


def test_cache_writes_for_an_hour_are_named_and_not_averaged(record, reconcile):
    """Half of the 80,000 writes are for an hour, at $6 in place of $3.75 a million."""
    record(*(bill := bill_of(billed(SONNET, usage=Usage(100_000, 10_000, 0, 80_000)))))
    usage, costs = (anthropic.admin_buckets(bill, one, DAYS) for one in ("usage", "cost"))
    usage[0]["results"][0]["cache_creation"] = {f"ephemeral_{life}_input_tokens": 40_000 for life in ("5m", "1h")}
    (short,) = (one for one in costs[0]["results"] if "5m" in one["token_type"])
    short["amount"] = "15"
    costs[0]["results"].append(short | {"amount": "24", "token_type": "cache_creation.ephemeral_1h_input_tokens"})
    found = reconcile(anthropic.page(usage), anthropic.page(costs))
    assert (found.shortfall_usd, "The spans lack the cache lifetime" in advice(found)[1]) == (0.09, True)


def test_a_discount_is_proved_where_nearly_all_tokens_are_input(record, reconcile):
    """gpt-5.4 lists at $2.50 and $15 a million, and for long prompts at $5 and $22.50."""
    bill, rows = [], []
    for day in range(3):
        sizes = {"": (100_000, 2.5, 15), ", long context": (300_000, 5, 22.5)}
        for suffix, (prompt, *rates) in sizes.items():
            bill.append(one := billed("gpt-5.4", day, Usage(prompt, 1_000 * (day + 1) * (1 + bool(suffix)))))
            rows += [
                row_of(one, amount_value=one.tokens(kind) * rate * 0.8 / 1e6, line_item=f"gpt-5.4, {kind}{suffix}")
                for kind, rate in zip(("input", "output"), rates, strict=True)
            ]
    record(*bill)
    (cause,) = reconcile(usage_csv(bill), as_csv("start_time,end_time,amount_value,line_item", rows)).causes
    assert "--discount 20% --from 2026-12-14 --until 2026-12-17" in cause.commands[0]
