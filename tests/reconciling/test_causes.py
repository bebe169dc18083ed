"""Shortfall and excess, and causes that are no missing calls. A request costs $0.045 on MINI and $0.45 on SONNET."""

import json
import re
from decimal import Decimal

import pytest

from spanledger.cli.commands.reconcile import show_reconciliation
from tests.support.billing import anthropic_exports as anthropic
from tests.support.billing import openai_exports as openai
from tests.support.billing import openrouter_exports as openrouter
from tests.support.billing.recorded import DAYS, MINI, ROUTED, SMALL, SONNET, bill_of, billed, differing, verdicts
from tests.support.provider import Usage

LOGINS = {MINI: "chatgpt.com", SONNET: "claude.ai"}


def of_openai(bill, usage_by=None, costs_by=None):
    reports = {"completions": usage_by, "costs": costs_by}
    return [openai.page(openai.buckets(bill, report, DAYS, by)) for report, by in reports.items()]


def of_either(bill):
    return of_openai(bill) if bill[0].model == MINI else [anthropic.console_usage(bill), anthropic.console_costs(bill)]


def test_a_discount_cancels_no_missing_calls_within_a_row(record, reconcile):
    """Two calls of $0.036 are missing, and the other eight are $0.009 too dear."""
    bill = bill_of(*(billed(share=Decimal("0.8")) for _ in range(10)))
    record(*bill[:8])
    found = reconcile(*of_openai(bill))
    assert (found.difference_usd, found.shortfall_usd, found.excess_usd, found.accounted_pct) == (0, 0.072, 0.072, 80)


def test_missing_input_and_extra_output_do_not_cancel(record, reconcile):
    record(billed(usage=Usage(92_000, 11_000)))
    usage, costs = of_openai(bill_of(billed()))
    found = reconcile(usage, costs)
    assert (found.difference_usd, found.shortfall_usd, found.excess_usd) == (0, 0.002, 0.002)
    found = reconcile(usage)
    assert (found.shortfall_usd, found.shortfall_tokens, found.excess_tokens) == (None, 8_000, 1_000)


def test_a_request_that_was_not_billed_cancels_no_missing_one(record, reconcile):
    bill = bill_of(billed(ROUTED), billed(ROUTED))
    record(bill[0], billed(ROUTED))
    found = reconcile(openrouter.requests_csv(bill))
    assert (found.difference_usd, found.shortfall_usd, found.excess_usd, found.accounted_pct) == (0, 0.15, 0.15, 50)


def test_a_model_that_the_ledger_lacks_is_a_shortfall_in_costs_without_models(record, reconcile):
    bill = bill_of(*(billed(SMALL, share=Decimal("0.5")) for _ in range(4)), billed(MINI))  # SMALL lists at $0.056
    record(*bill[:4])
    found = reconcile(*of_openai(bill, costs_by=()))
    assert (found.shortfall_usd, found.excess_usd) == (0.045, 0.112)


def sizes(found):
    return {cause.verdict: (cause.shortfall_usd, cause.excess_usd) for cause in found.causes}


def test_a_discount_that_just_cancels_missing_calls_has_its_own_cause(record, reconcile):
    """One call of $0.036 is missing, and the other four are $0.009 too dear."""
    bill = bill_of(*(billed(share=Decimal("0.8")) for _ in range(5)))
    record(*bill[:4])
    found = reconcile(*of_openai(bill, costs_by=()))
    assert (found.shortfall_usd, found.excess_usd) == (0.036, 0.036)
    assert sizes(found) == {"calls_missing": (0.036, 0), "price_differs": (0, 0.036)}


def test_a_missing_call_takes_in_no_surcharge_on_another_model(record, reconcile):
    bill = bill_of(billed(SMALL, share=Decimal("1.5")), billed(MINI))  # SMALL lists at $0.056
    record(bill[0])
    assert sizes(reconcile(*of_openai(bill, costs_by=()))) == {"calls_missing": (0.045, 0), "price_differs": (0.028, 0)}


def test_an_extra_call_takes_in_no_discount_on_another_model(record, reconcile):
    bill = bill_of(billed(SMALL, share=Decimal("0.5")))
    record(*bill, billed(MINI))
    assert sizes(reconcile(*of_openai(bill, costs_by=()))) == {"calls_extra": (0, 0.045), "price_differs": (0, 0.028)}


def test_what_the_headline_has_beyond_the_causes_is_noted(record, reconcile):
    bill = bill_of(billed(share=Decimal("1.005")), billed(SMALL))
    record(bill[0])
    (note,) = reconcile(*of_openai(bill)).notes
    assert note.startswith("Rows that agree within the tolerance add $0.000225 to the shortfall")


def test_a_missing_call_without_a_price_is_an_unknown_shortfall(record, reconcile, capsys):
    bill = bill_of(*(billed(SMALL, share=Decimal("0.5")) for _ in range(4)), billed(MINI))
    record(*bill[:4])
    found = reconcile(*(json.dumps(page).replace(MINI, "gpt-limerick") for page in of_openai(bill, costs_by=())))
    assert (found.shortfall_usd, found.accounted_pct, found.unvalued_tokens) == (None, None, 110_000)
    assert sizes(found) == {"calls_missing": (None, 0), "price_differs": (0, 0.067)}
    show_reconciliation(found)
    assert re.search(r"Shortfall +an unknown amount.*at least \$0.0670.*for +unknown", capsys.readouterr().out, re.S)


@pytest.mark.parametrize(
    ("instead", "words"), [((), "no calls at all on these days"), ((SONNET,), "no call to openai")]
)
def test_a_day_without_calls_in_the_middle_is_named(instead, words, record, reconcile):
    bill = bill_of(*(billed(day=day) for day in range(3)))
    record(bill[0], bill[2], *(billed(model, 1) for model in instead))
    (cause,) = reconcile(*of_openai(bill)).causes
    assert words in cause.next_step


def test_one_cause_is_told_once_for_all_its_days_and_models(record, reconcile):
    bill = bill_of(*(billed(model, day) for model in (MINI, SMALL) for day in range(3) for _ in range(2)))
    record(*bill[::2])
    (cause,) = reconcile(*of_openai(bill)).causes
    assert (cause.verdict, cause.rows, cause.shortfall_usd) == ("calls_missing", [0, 1, 2, 3, 4, 5], 0.303)


@pytest.mark.parametrize(
    ("days", "where", "words"),
    [
        ((), None, "The ledger has no model calls at all."),
        (
            (10, 12),
            None,
            "The ledger has no calls on these days. Its first is of 2026-12-24, and its last of 2026-12-26.",
        ),
        ((-4, 12), None, "The ledger has no calls on these days. Its first is of 2026-12-10,"),
        ((0, 1, 2), "run=other", "No call of these days matches `--where`."),
    ],
)
def test_an_export_of_days_on_which_the_ledger_has_nothing(days, where, words, record, reconcile):
    for day in days:
        record(billed(day=day))
    (cause,) = reconcile(*of_openai(bill_of(*(billed(day=day) for day in range(3)))), where=where).causes
    assert (cause.next_step.startswith(words), "instrumented" in cause.next_step) == (True, False)


def test_days_before_the_ledger_began_are_a_cause_of_their_own(record, reconcile):
    bill = bill_of(*(billed(day=day) for day in (0, 1, 2, 2)))
    record(bill[3])
    before, since = reconcile(*of_openai(bill)).causes
    assert (before.rows, since.rows, "no calls on these days" in before.next_step) == ([0, 1], [2], True)


def test_a_charge_without_a_model_on_a_day_without_requests_is_not_traced(record, reconcile):
    record(request := billed())
    usage, costs = of_openai(bill_of(request), costs_by=())
    costs["data"][1]["results"].append(openai.cost_result(None, 0.1))
    found = reconcile(usage, costs)
    (row,) = differing(found)
    assert (row.verdict, found.agrees, found.not_traced_usd, found.shortfall_usd) == ("not_traced", True, 0.1, 0)
    assert "no model and no requests" in row.explanation
    assert verdicts(reconcile(costs))[1, "all models"] == "calls_missing"  # without the usage, there may be requests


def test_a_charge_without_a_model_may_be_for_usage_that_has_no_cost(record, reconcile):
    record(request := billed())
    usage, costs = of_openai(bill_of(request, billed(SMALL)))
    costs["data"][0]["results"][:2] = [openai.cost_result("something quite new", 0.056)]
    assert verdicts(reconcile(usage, costs))[0, "something quite new"] == "calls_missing"


def test_a_saved_page_with_anthropics_seats_shows_no_missing_calls(record, reconcile):
    bill = bill_of(billed(SONNET), billed(SONNET, product="chat"))
    record(bill[0])
    pages = (
        anthropic.page(anthropic.analytics_rows(bill, one, DAYS, ("model", "product"))) for one in ("usage", "cost")
    )
    assert verdicts(reconcile(*pages)) == {(0, SONNET): "match", (0, "chat"): "not_traced"}


def test_a_download_of_decisions_adds_to_that_of_completions(record, ledger):
    bill = bill_of(billed(), billed(product="decisions"))
    record(*bill)
    files = [
        (f"{report}_usage_2026-12-14.csv", openai.csv_download(openai.USAGE_HEADERS["2026-10"], buckets).encode())
        for report in ("completions", "decisions")
        for buckets in [openai.buckets(bill, report, DAYS)]
    ]
    assert verdicts(ledger.reconcile(files)) == {(0, MINI): "match"}


@pytest.mark.parametrize("model", LOGINS)
def test_calls_on_a_subscription_are_left_out(model, record, reconcile):
    bill = bill_of(billed(model), billed(model, day=2))
    record(*bill)
    record(billed(model), billed(model, day=1), more={"server.address": LOGINS[model]})
    found = reconcile(*of_either(bill))
    assert verdicts(found) == {(0, model): "match", (2, model): "match"}
    assert found.notes == ["Calls made under a subscription's login are on no API bill, and were left out: 2."]


@pytest.mark.parametrize(("model", "missing"), [(MINI, 1), (SONNET, 2)])
def test_calls_on_a_subscription_hide_no_missing_ones(model, missing, record, reconcile):
    record(billed(model), more={"server.address": LOGINS[model]})
    found = reconcile(*of_either(bill_of(*(billed(model) for _ in range(missing)))))
    assert (verdicts(found), found.accounted_pct) == ({(0, model): "calls_missing"}, 0)


def test_claude_code_under_the_consoles_login_counts(record, reconcile):
    record(request := billed(SONNET), more={"server.address": "claude.ai"})
    found = reconcile(*of_either(bill_of(request)))
    assert (verdicts(found), "were counted" in found.notes[0]) == ({(0, SONNET): "match"}, True)


@pytest.mark.parametrize("other", [{"more": {"server.address": "chatgpt.com"}}, {"provider": None}])
def test_no_command_prices_calls_that_are_not_on_the_bill(other, record, reconcile):
    record(request := billed(share=Decimal("0.8")))
    record(billed(), **other)
    (row,) = reconcile(*of_openai(bill_of(request))).rows
    assert (row.implied_discount_pct, row.commands) == (20, [])


def test_a_discount_is_found_where_the_ledger_used_several_rates(record, reconcile):
    """Each day has a standard call and a batch's, which costs half."""
    usages = [Usage(100_000, 10_000), Usage(100_000, 30_000)]
    standard, batches = (
        [billed(MINI, day, usages[day], share=Decimal(share)) for day in (0, 1)] for share in (".8", ".4")
    )
    record(*standard)
    record(*batches, more={"openai.response.service_tier": "batch"})
    found = reconcile(*of_openai(bill_of(*standard, *batches)))
    assert [row.implied_discount_pct for row in found.rows] == [20, 20]
