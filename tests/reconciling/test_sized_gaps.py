"""Whether gaps that have a size explain a difference. A request to gpt-5-mini costs $0.045."""

from decimal import Decimal

import pytest

from tests.support.billing import anthropic_exports as anthropic
from tests.support.billing import openai_exports as openai
from tests.support.billing.recorded import DAYS, SMALL, SONNET, bill_of, billed, differing
from tests.support.sized_gaps import estimated

pytestmark = pytest.mark.databases("sqlite")


def exports(bill, reports=("completions", "costs")):
    return [openai.page(openai.buckets(bill, report, DAYS, None)) for report in reports]


@pytest.mark.parametrize("reports", [("completions", "costs"), ("completions",)])
def test_gaps_explain_only_a_difference_of_their_own_size(record, reconcile, reports):
    bill = bill_of(*(billed(day=0) for _ in range(2)), *(billed(day=1) for _ in range(11)))
    record(bill[0], bill[2])
    record(bill[1], bill[3], **estimated(100_000, 5_000), run="timeouts")  # $0.035 each
    found = reconcile(*exports(bill, reports))
    near, far = differing(found)
    assert (near.verdict, near.missing_cost_usd, near.unexplained_usd) == ("known_gap", 0.035, 0)
    assert "cost about $0.0350, which explains the $0.0450 that the missing tokens are worth" in near.explanation
    assert far.verdict == "calls_missing"
    assert (far.unexplained_usd, [run.run_id for run in far.runs], far.commands) == (0.415, ["timeouts"], [])
    assert "leaves unexplained $0.4150 of the $0.4500" in far.explanation
    assert found.explained_by_gaps_usd == (0.08 if "costs" in reports else 0)


def test_with_costs_alone_small_gaps_leave_the_price_in_question(record, reconcile):
    bill = bill_of(*(billed(SONNET) for _ in range(5)))  # $0.45 each
    record(bill[0])
    record(bill[1], **estimated(100_000, 10_000))
    (row,) = reconcile(anthropic.console_costs(bill)).rows
    assert (row.verdict, row.unexplained_usd, row.commands) == ("price_differs", 1.35, [])


def test_a_discount_does_not_make_missing_calls_look_as_small_as_the_gaps(record, reconcile):
    bill = bill_of(*(billed(share=Decimal("0.55")) for _ in range(10)))
    record(*bill[:5])
    record(bill[5], **estimated(100_000, 10_000))
    (row,) = differing(reconcile(*exports(bill)))
    assert (row.verdict, row.unexplained_usd) == ("calls_missing", 0.18)


@pytest.mark.parametrize(("share", "unexplained_usd"), [("3", 0.9), ("0.9", -0.045), ("0.8", -0.09), ("0.95", -0.0225)])
def test_gaps_that_explain_the_tokens_do_not_explain_the_price(record, reconcile, share, unexplained_usd):
    bill = bill_of(*(billed(share=Decimal(share)) for _ in range(10)))
    record(*bill[:9])
    record(bill[9], **estimated(100_000, 10_000))
    (row,) = differing(reconcile(*exports(bill)))
    assert (row.verdict, row.missing_cost_usd, row.unexplained_usd) == ("price_differs", 0.045, unexplained_usd)
    assert row.explanation.endswith("but not the price: with them, the ledger would have $0.4500.")
    assert (row.commands, row.implied_rates, row.implied_discount_pct) == ([], None, None)
    costs_of_all_models = openai.page(openai.buckets(bill, "costs", DAYS, ()))
    assert "calls_missing" not in {row.verdict for row in reconcile(exports(bill)[0], costs_of_all_models).rows}


def test_with_costs_alone_no_discount_is_fitted_to_an_incomplete_ledger(record, reconcile):
    bill = bill_of(*(billed(SONNET, share=Decimal("0.5")) for _ in range(5)))
    record(*bill[:4])
    record(bill[4], **estimated(100_000, 10_000))
    (row,) = reconcile(anthropic.console_costs(bill)).rows
    assert (row.verdict, row.commands, row.implied_discount_pct) == ("price_differs", [], None)


def test_a_filter_on_a_snapshot_keeps_the_gaps_of_its_alias(record, reconcile):
    bill = bill_of(billed(), billed())
    record(bill[0], model="gpt-5-mini-2025-08-07")
    record(bill[1], model="gpt-5-mini", **estimated(100_000, 10_000))
    (row,) = differing(reconcile(*exports(bill), where="model=gpt-5-mini-2025-08-07"))
    assert (row.verdict, row.missing_cost_usd) == ("known_gap", 0.045)


def test_one_gap_without_a_size_may_explain_anything_of_its_model(record, reconcile):
    bill = bill_of(*(billed() for _ in range(10)))
    record(bill[0])
    record(bill[1], **estimated(100_000))
    record(billed(SMALL), tokens=(None, None))
    assert reconcile(*exports(bill)).rows[-1].verdict == "calls_missing"
    record(bill[2], tokens=(None, None))
    row = reconcile(*exports(bill)).rows[-1]
    assert (row.verdict, row.missing_cost_usd, row.unexplained_usd) == ("known_gap", None, None)
