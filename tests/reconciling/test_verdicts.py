"""Each row's verdict and its explanation."""

import shlex
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tests.support.billing import anthropic_exports as anthropic
from tests.support.billing import openai_exports as openai
from tests.support.billing.recorded import (
    DAYS,
    EMBEDDING,
    HAIKU,
    MINI,
    SMALL,
    SONNET,
    START,
    bill_of,
    billed,
    differing,
    span_of,
    verdicts,
)
from tests.support.provider import Usage
from tests.support.spans import task
from tests.support.terminal import run_command

CACHED = Usage(150_000, 10_000, cached_input_tokens=40_000, cache_write_tokens=20_000)


def of_openai(bill, days=DAYS, group_by=None):
    return [openai.page(openai.buckets(bill, report, days, group_by)) for report in ("completions", "costs")]


def of_console(bill):
    return anthropic.console_usage(bill), anthropic.console_costs(bill)


def of_admin_api(bill):
    return [anthropic.page(anthropic.admin_buckets(bill, report, DAYS)) for report in ("usage", "cost")]


def test_the_headline_and_a_row_hold_both_sides(record, reconcile):
    bill = bill_of(billed(), billed(), billed(), billed(day=1))
    record(*bill[1:])
    found = reconcile(*of_openai(bill))
    assert (found.agrees, found.billed_usd, found.ledger_usd, found.difference_usd) == (False, 0.18, 0.135, 0.045)
    assert found.accounted_pct == 75
    assert [(day.billed_usd, day.ledger_usd, day.agrees) for day in found.days] == [
        (0.135, 0.09, False),
        (0.045, 0.045, True),
    ]
    row = found.model_dump(mode="json")["rows"][0]
    assert (row["day"], row["provider"], row["model"], row["verdict"]) == (
        "2026-12-14",
        "openai",
        MINI,
        "calls_missing",
    )
    figures = ("input_tokens", "output_tokens", "calls", "cost_usd")
    assert [row["billed"][name] for name in figures] == [300_000, 30_000, 3, 0.135]
    assert [row["ledger"][name] for name in figures] == [200_000, 20_000, 2, 0.09]
    assert "--project" in row["next_step"]


def test_an_excess_makes_up_for_no_shortfall_elsewhere(record, reconcile):
    record(billed(day=1))
    found = reconcile(*of_openai(bill_of(billed(day=0))))
    assert verdicts(found) == {(0, MINI): "calls_missing", (1, MINI): "calls_extra"}
    assert (found.difference_usd, found.accounted_pct) == (0, 0)
    assert (found.shortfall_usd, found.excess_usd) == (0.045, 0.045)


def test_only_the_sellers_and_days_of_the_export_are_compared(record, reconcile):
    covered = billed(day=1)
    record(billed(day=0), covered, billed(SONNET, day=1), billed(day=2))
    found = reconcile(*of_openai(bill_of(covered), DAYS[1:2]))
    assert (verdicts(found), found.ledger_usd) == ({(1, MINI): "match"}, 0.045)


def test_the_kind_of_token_that_differs_is_named(record, reconcile):
    record(billed(usage=Usage(100_000, 6_000)))
    (row,) = reconcile(*of_openai(bill_of(billed()))).rows
    assert (row.verdict, row.differs) == ("calls_missing", ["output_tokens", "cost_usd"])
    assert row.explanation.startswith("Output tokens 10,000 billed, 6,000 in the ledger")


@pytest.mark.parametrize("with_costs", [True, False])
def test_cache_reads_that_the_spans_lack_are_named_and_no_price_is_advised(with_costs, record, reconcile):
    record(billed(usage=Usage(100_000, 10_000)))
    files = of_openai(bill_of(billed(usage=Usage(100_000, 10_000, cached_input_tokens=80_000))))
    (row,) = reconcile(*files[: 1 + with_costs]).rows
    assert (row.verdict, row.differs[0], row.commands) == ("price_differs", "cached_input_tokens", [])


@pytest.mark.parametrize(("tolerance", "verdict"), [("1%", "match"), ("0.1%", "calls_missing"), (0, "calls_missing")])
def test_the_tolerance_decides_about_small_differences(tolerance, verdict, record, reconcile):
    request = billed()
    record(request)
    found = reconcile(*of_openai(bill_of(request, billed(usage=Usage(500, 50)))), tolerance=tolerance)
    assert verdicts(found) == {(0, MINI): verdict}


def test_each_row_may_be_half_a_cent_off(record, reconcile):
    """Ten keys each spend 1.4 cents on input, billed as 1, and 0.4 on output, billed as 0."""
    bill = bill_of(*(billed(HAIKU, usage=Usage(14_000, 800), owner=f"team{number}") for number in range(10)))
    record(*bill)
    found = reconcile(anthropic.console_costs(bill), tolerance=0)
    assert (found.agrees, found.billed_usd, found.ledger_usd) == (True, 0.10, 0.18)
    record(billed(HAIKU, usage=Usage(30_000, 1)))
    assert verdicts(reconcile(anthropic.console_costs(bill))) == {(0, HAIKU): "price_differs"}


@pytest.mark.parametrize("files", [slice(0, 2), slice(0, 1), slice(1, 2)], ids=["both", "tokens", "costs"])
def test_a_shortfall_where_the_ledger_had_a_gap_names_the_runs(files, record, reconcile):
    bill = bill_of(billed(SONNET), billed(SONNET), billed(SONNET, day=1))
    record(bill[0], bill[2], run="whole")
    record(bill[1], run="streamed", tokens=(None, None))
    found = reconcile(*of_console(bill)[files])
    assert verdicts(found) == {(0, SONNET): "known_gap", (1, SONNET): "match"}
    row = found.rows[0]
    assert [(run.run_id, run.gaps) for run in row.runs] == [("streamed", {"calls_without_usage": 1})]
    assert row.commands[0].startswith("spanledger report streamed --db ")


def test_a_gap_of_another_model_or_day_explains_nothing(record, reconcile):
    bill = bill_of(billed(SONNET), billed(SONNET))
    record(bill[0])
    record(billed(MINI), billed(HAIKU), billed(SONNET, day=1), tokens=(None, None))
    assert verdicts(reconcile(*of_console(bill)))[0, SONNET] == "calls_missing"


def test_a_task_that_never_ended_is_a_known_gap(send, reconcile):
    bill = bill_of(billed(), billed())
    send(span_of(bill[0], task()), run="killed")
    (row,) = reconcile(*of_openai(bill)).rows
    assert (row.verdict, [run.run_id for run in row.runs]) == ("known_gap", ["killed"])


def test_an_excess_names_the_calls_that_were_flagged_as_possible_duplicates(send, reconcile):
    request = billed()
    again = span_of(replace(request, when=request.when + timedelta(hours=1)))
    send(span_of(request), again)
    (row,) = reconcile(*of_openai(bill_of(request))).rows
    assert row.verdict == "calls_extra"
    assert [(call.span_id, call.request_id) for call in row.possible_duplicates] == [(again.span_id, request.id)]


def test_a_discount_on_all_models_is_one_cause_with_a_command_for_each(record, reconcile):
    models = (SONNET, HAIKU)
    bill = bill_of(
        *(billed(model, day, CACHED, share=Decimal("0.85" if day else 1)) for model in models for day in range(3))
    )
    record(*bill)
    found = reconcile(*of_admin_api(bill))
    assert {(row.day, row.verdict, row.implied_discount_pct) for row in differing(found)} == {
        (day, "price_differs", 15) for day in DAYS[1:]
    }
    (cause,) = found.causes
    assert [command.partition(" --db")[0] for command in cause.commands] == [
        f"spanledger prices set {HAIKU} --provider anthropic --discount 15% --from 2026-12-15 --until 2026-12-17",
        f"spanledger prices set {SONNET} --provider anthropic --discount 15% --from 2026-12-15 --until 2026-12-17",
        "spanledger rebuild --since 2026-12-15",
    ]


def test_the_commands_bring_the_ledger_to_the_bill_even_over_an_earlier_discount(record, reconcile, capfd, monkeypatch):
    def paste(*commands):
        for command in commands:
            assert run_command(capfd, monkeypatch, *shlex.split(command)[1:]).status == 0

    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
    bill = bill_of(*(billed(model, 0, CACHED, share=Decimal("0.85")) for model in (SONNET, HAIKU)))
    record(*bill)
    commands = reconcile(*of_admin_api(bill)).causes[0].commands
    paste(*(command.replace("15%", "62%") for command in commands))
    assert reconcile(*of_admin_api(bill)).causes[0].commands == commands
    paste(*commands)
    assert reconcile(*of_admin_api(bill)).agrees


def test_a_rate_of_one_kind_of_token_is_worked_out(record, reconcile):
    request = billed(usage=Usage(100_000, 10_000, cached_input_tokens=20_000))
    record(request)
    usage, costs = of_openai(bill_of(request))
    costs["data"][0]["results"][-1]["amount"]["value"] = 0.015
    (row,) = reconcile(usage, costs).rows
    assert (row.verdict, row.implied_rates) == ("price_differs", {"input": 0.25, "cache_read": 0.025, "output": 1.5})
    assert row.commands[0].startswith(f"spanledger prices set {MINI} --input 0.25 --output 1.5 --cache-read 0.025 ")


def test_an_unpriced_model_gets_the_rates_of_the_bill(record, reconcile):
    request = billed()
    record(request, model="gpt-next-preview")
    files = [
        str(page).replace(MINI, "gpt-next-preview")
        for page in map(openai.json_download, (one["data"] for one in of_openai(bill_of(request))))
    ]
    (row,) = reconcile(*files).rows
    assert (row.verdict, row.ledger.cost_usd, row.implied_rates) == (
        "price_differs",
        None,
        {"input": 0.25, "output": 2},
    )


def test_costs_alone_advise_no_price_where_missing_calls_would_explain_them_too(record, reconcile):
    bill = bill_of(*(billed(SONNET, day) for day in (0, 0, 0, 1)))
    record(*bill[1:])
    (row,) = differing(reconcile(anthropic.console_costs(bill)))
    assert (row.verdict, row.billed.input_tokens, row.commands) == ("price_differs", None, [])
    assert "Add the usage export" in row.next_step


def test_no_price_is_fitted_to_costs_that_leave_out_anthropics_priority_tier(record, reconcile):
    bill = bill_of(billed(SONNET), billed(SONNET))
    record(*bill)
    usage = anthropic.page(anthropic.admin_buckets(bill, "usage", DAYS))
    usage["data"][0]["results"][0]["service_tier"] = "priority"
    (row,) = reconcile(usage, anthropic.page(anthropic.admin_buckets(bill_of(bill[0]), "cost", DAYS))).rows
    assert (row.verdict, "Priority Tier" in row.next_step, row.commands) == ("price_differs", True, [])


def test_costs_without_models_are_explained_by_the_usage(record, reconcile):
    bill = bill_of(billed(), billed(SMALL), billed(SMALL), billed(day=1, share=Decimal("0.8")))
    record(*bill[:2], bill[3])
    found = reconcile(of_openai(bill)[0], of_openai(bill, group_by=())[1])
    assert verdicts(found) == {
        (0, MINI): "match",
        (0, SMALL): "calls_missing",
        (0, "all models"): "calls_missing",
        (1, MINI): "match",
        (1, "all models"): "price_differs",
    }
    assert (found.billed_usd, found.ledger_usd, found.rows[-1].implied_discount_pct) == (0.193, 0.146, None)
    assert [len(cause.rows) for cause in found.causes] == [2, 1]


def test_searches_that_name_no_model_leave_their_models_row(record, reconcile):
    bill = bill_of(billed(searches=3), billed(SONNET, searches=2))
    record(*bill)
    found = reconcile(*of_openai(bill), *of_admin_api(bill))
    assert [(row.model, row.billed.cost_usd, row.ledger.cost_usd, row.verdict) for row in found.rows] == [
        (SONNET, 0.45, 0.45, "match"),
        (None, 0.02, 0.02, "match"),
        (MINI, 0.045, 0.045, "match"),
        (None, 0.03, 0.03, "match"),
    ]
    (row,) = reconcile(*of_console(bill)).rows
    assert (row.model, row.billed.cost_usd, row.ledger.searches, row.verdict) == (SONNET, 0.47, 2, "match")


def test_searches_that_the_spans_lack_are_missing(record, reconcile):
    request = billed(searches=3)
    record(replace(request, searches=0))
    assert verdicts(reconcile(*of_openai(bill_of(request)))) == {(0, MINI): "match", (0, "web search"): "calls_missing"}


@pytest.mark.parametrize(
    ("line_item", "verdict"),
    [
        ("vector store storage", "not_traced"),
        ("assistants api | file search", "not_traced"),
        ("code interpreter sessions", "not_traced"),
        ("fine-tuning | gpt-4.1-mini, training", "not_traced"),
        ("something quite new", "not_traced"),
        (None, "not_traced"),
        ("whisper", "calls_missing"),
    ],
)
def test_every_charge_is_in_some_row(line_item, verdict, record, reconcile):
    request = billed()
    record(request)
    usage, costs = of_openai(bill_of(request))
    costs["data"][0]["results"].append(openai.cost_result(line_item, 1.5))
    found = reconcile(usage, costs)
    assert [(row.billed.cost_usd, row.verdict) for row in differing(found)] == [(1.5, verdict)]
    assert (found.agrees, found.billed_usd) == (verdict == "not_traced", 1.545)


def test_embeddings_are_compared_only_where_an_export_is_about_them(record, reconcile):
    bill = bill_of(billed(), billed(EMBEDDING, usage=Usage(500_000, 0)))
    record(*bill)
    usage, costs = of_openai(bill)
    found = reconcile(usage)
    assert (verdicts(found), EMBEDDING in found.notes[0]) == ({(0, MINI): "match"}, True)
    both = {(0, MINI): "match", (0, EMBEDDING): "match"}
    assert verdicts(reconcile(usage, costs)) == both
    assert verdicts(reconcile(usage, openai.page(openai.buckets(bill, "embeddings", DAYS)))) == both


def test_a_day_that_is_still_running_is_marked(reconcile):
    tomorrow = datetime.now(UTC) + timedelta(minutes=10)
    found = reconcile(*of_console(bill_of(billed(HAIKU), billed(HAIKU, when=tomorrow))))
    assert [day.running for day in found.days] == [False, True]
    assert "still running" in found.rows[1].next_step


def test_a_call_across_midnight_may_be_billed_on_either_day(record, reconcile):
    others, late = [billed(), billed(day=1)], billed(when=START + timedelta(hours=23, minutes=59))
    record(*others)
    record(late, seconds=120)
    for when in (late.when, late.when + timedelta(seconds=120)):
        assert reconcile(*of_openai(bill_of(*others, replace(late, when=when)))).agrees
    assert not reconcile(*of_openai(bill_of(*others))).agrees


def test_calls_that_name_no_seller_count_if_the_bill_has_them(record, reconcile):
    bill = bill_of(billed(), billed(SMALL))
    record(*bill, billed(SONNET), provider=None)
    assert verdicts(reconcile(*of_openai(bill))) == {(0, MINI): "match", (0, SMALL): "match"}


def test_a_model_that_the_ledger_has_under_another_seller_is_pointed_out(record, reconcile):
    record(request := billed(), provider="azure")
    (row,) = reconcile(*of_openai(bill_of(request))).rows
    assert (row.verdict, "under azure" in row.next_step) == ("calls_missing", True)


@pytest.mark.parametrize(("usd", "shown"), [(0.03125, "$0.0313"), (0.0000125, "$0.000013")])
def test_an_explanation_rounds_money_as_the_table_does(usd, shown, reconcile):
    result = {"line_item": "gpt-5-mini, input", "amount": {"value": usd, "currency": "usd"}}
    bucket = {"start_time": 1_767_225_600, "end_time": 1_767_312_000, "results": [result]}
    (row,) = reconcile({"data": [bucket]}).rows
    assert f"Cost {shown} billed" in row.explanation
