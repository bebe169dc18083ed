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
    assert near.explanation.endswith("Known gaps cost about $0.0350, which explains a difference of $0.0450.")
    assert far.verdict == "calls_missing"
    assert (far.unexplained_usd, [run.run_id for run in far.runs], far.commands) == (0.415, ["timeouts"], [])
    assert "leaves $0.4150 of a difference of $0.4500 unexplained" in far.explanation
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


def test_one_gap_without_a_size_may_explain_anything_of_its_model(record, reconcile):
    bill = bill_of(*(billed() for _ in range(10)))
    record(bill[0])
    record(bill[1], **estimated(100_000))
    record(billed(SMALL), tokens=(None, None))
    assert reconcile(*exports(bill)).rows[-1].verdict == "calls_missing"
    record(bill[2], tokens=(None, None))
    row = reconcile(*exports(bill)).rows[-1]
    assert (row.verdict, row.missing_cost_usd, row.unexplained_usd) == ("known_gap", None, None)
