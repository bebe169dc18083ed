"""The commands that `reconcile` advises, pasted as they are, give the prices that were charged, and no others."""

import random
import shlex
from dataclasses import replace
from decimal import Decimal

import pytest

from tests.support.billing import openai_exports as openai
from tests.support.billing.bill import days_from
from tests.support.billing.formats import all_formats
from tests.support.billing.recorded import DAYS, HAIKU, MINI, ROUTED, SMALL, SONNET, START, bill_of, billed, span_of
from tests.support.provider import Usage

# So much output that the Console's cents show a discount. The mix of tokens differs from day to day.
CLAUDE = [Usage(150_000, 900_000 + day * 400_000, 40_000, 20_000) for day in range(3)]
GPT = [Usage(150_000, 10_000, 40_000)] * 3
LARGE, WEEK = "gpt-5-2025-08-07", days_from(START.date(), 7)
CONSOLE, ADMIN, OPENAI = "Anthropic both CSVs", "Anthropic Admin API", "OpenAI JSON downloads"

pytestmark = pytest.mark.programs  # each test runs several commands


def paying(shares, **more):
    """`shares` has each model's share of the list price on each day."""
    return bill_of(
        *(
            billed(model, day, (GPT if "gpt" in model else CLAUDE)[day], share=Decimal(share), **more)
            for model, of_days in shares.items()
            for day, share in enumerate(of_days.split())
            for _ in range(3)
        )
    )


def paste(cli, found):
    for command in (command for cause in found.causes for command in cause.commands):
        assert cli(*shlex.split(command)[1:]).status == 0


@pytest.fixture
def follow_advice(cli, ledger):
    def follow(files):
        before = ledger.reconcile(files)
        assert {row.verdict for row in before.rows} - {"match"} == {"price_differs"}
        paste(cli, before)
        assert [row.explanation for row in ledger.reconcile(files).rows if row.verdict != "match"] == []

    return follow


CONTRACTS = {
    "all models from a day on": (CONSOLE, {SONNET: "1 .85 .85", HAIKU: "1 .85 .85"}),
    "costs with their quantities": ("OpenAI cost CSV 2026-08", {MINI: ".875 .875 .875", SMALL: ".875 .875 .875"}),
    "one model on one day": (OPENAI, {MINI: "1 .5 1", SMALL: "1 1 1"}),
    "all models for one day": (OPENAI, {MINI: "1 .5 1", SMALL: "1 .5 1"}),
    "each model its own": (ADMIN, {SONNET: "1 .8 .8", HAIKU: ".7 .7 1"}),
    "above the list": (OPENAI, {MINI: "1.1 1.1 1.1"}),
    "through a router": ("OpenRouter CSV", {ROUTED: ".9 .9 .9"}),
}


@pytest.mark.parametrize(("export", "shares"), CONTRACTS.values(), ids=CONTRACTS)
def test_a_contract_is_found(export, shares, send, follow_advice):
    bill = paying(shares)
    send(*map(span_of, bill))
    follow_advice(all_formats(bill, DAYS)[export].files)


@pytest.mark.parametrize("export", [CONSOLE, OPENAI])
def test_a_discount_that_covers_searches(export, send, follow_advice):
    bill = paying({SONNET: ".8 .8", MINI: ".8 .8"}, searches=5)
    send(*map(span_of, bill))
    follow_advice(all_formats(bill, DAYS)[export].files)


@pytest.mark.parametrize(
    ("stored", "shares"),
    [
        ("--provider anthropic --discount 10%", ".8 .8"),
        ("--provider anthropic --discount 10% --from 2026-12-15", ".8 .8"),
        (f"{SONNET} --discount 10%", "1 1"),
        (f"{SONNET} --input 2 --output 9 --until 2026-12-15", ".8 .8"),
    ],
)
def test_prices_that_were_set_before_are_corrected(stored, shares, cli, send, follow_advice):
    bill = paying({SONNET: shares, HAIKU: shares})
    assert cli("prices", "set", *stored.split()).status == 0
    send(*map(span_of, bill))
    follow_advice(all_formats(bill, DAYS)[ADMIN].files)


def test_new_token_rates_keep_the_rate_for_searches(send, follow_advice):
    bill = bill_of(*paying({SONNET: "1.1"}), billed(SONNET, usage=Usage(10, 1), searches=9))
    send(*map(span_of, bill))
    follow_advice(all_formats(bill, DAYS)[ADMIN].files)


@pytest.mark.parametrize("share", [".8", "1.1"])
def test_a_model_under_two_names(share, send, follow_advice):
    bill = paying({SONNET: share})
    send(span_of(bill[0], model="claude-sonnet-4-5"), *map(span_of, bill[1:]))
    follow_advice(all_formats(bill, DAYS)[ADMIN].files)


@pytest.mark.parametrize("export", [ADMIN, "Anthropic Analytics API"])
def test_a_model_without_a_price(export, send, follow_advice):
    bill = paying({SONNET: "1 1"})
    send(*(span_of(one, model="claude-limerick-9") for one in bill))
    texts = [text.replace(SONNET, "claude-limerick-9") for text in all_formats(bill, DAYS)[export].texts]
    follow_advice([("export", text.encode()) for text in texts])


NO_PROOF = {
    "costs alone": ("Anthropic cost CSV 2026-08", {SONNET: ".875 .875 .875"}, "Add the usage export"),
    "costs without models": ("OpenAI ungrouped CSVs", {MINI: ".8 .8", SMALL: ".8 .8"}, "grouped by line item"),
    "another rate each day": (OPENAI, {MINI: ".9 .8 .7"}, "No other day has this rate"),
    "an odd rate on one day": (OPENAI, {MINI: "1 .83417 1"}, "No other day has this rate"),
    "a price that may have begun within the last day": (OPENAI, {MINI: "1 .9"}, "No other day has this rate"),
    "one day's total": ("OpenRouter CSV", {ROUTED: ".9"}, "not split by kind of token"),
}


@pytest.mark.parametrize(("export", "shares", "words"), NO_PROOF.values(), ids=NO_PROOF)
def test_without_proof_it_says_which_export_would_tell(export, shares, words, send, ledger):
    bill = paying(shares)
    send(*map(span_of, bill))
    (cause,) = ledger.reconcile(all_formats(bill, DAYS)[export].files).causes
    assert (cause.verdict, cause.commands, words in cause.next_step) == ("price_differs", [], True)


def test_a_discount_that_leaves_out_searches_is_set_as_rates(send, follow_advice):
    bill = bill_of(*paying({MINI: ".8 .8"}), *(billed(MINI, day, Usage(0, 0), searches=9) for day in (0, 1)))
    send(*map(span_of, bill))
    follow_advice(all_formats(bill, DAYS)[OPENAI].files)


def test_batches_that_the_spans_do_not_name_are_no_discount(send, ledger):
    bill = bill_of(*(billed(MINI, day, share=Decimal(share)) for day in (0, 1) for share in ("1", ".5")))
    send(*map(span_of, bill))
    usage, costs = all_formats(bill, DAYS)[OPENAI].files
    (cause,) = ledger.reconcile([("usage", usage[1].replace(b'"batch": null', b'"batch": true')), costs]).causes
    assert (cause.commands, "the tier batch" in cause.next_step) == ([], True)


def test_no_command_prices_the_calls_that_a_filter_leaves_out(send, ledger):
    bill = paying({MINI: ".8"})
    send(*map(span_of, bill), run="ours")
    files = all_formats(bill, DAYS)[OPENAI].files
    assert len(ledger.reconcile(files, where="run=ours").causes[0].commands) == 2
    send(span_of(billed(MINI)), run="of another account")
    (row,) = ledger.reconcile(files, where="run=ours").rows
    assert (row.implied_discount_pct, row.commands) == (20, [])


def only_cause(ledger, files):
    (cause,) = ledger.reconcile(files).causes
    return cause


@pytest.mark.parametrize(
    "stored", ["--host api.openai.com --discount 10%", "--tier standard --discount 10%", "--tier standard --free"]
)
def test_an_own_entry_that_would_win_is_named_in_place_of_a_command(stored, cli, send, ledger):
    bill = paying({MINI: ".8 .8"})
    assert cli("prices", "set", MINI, *stored.split()).status == 0
    send(*(span_of(one, more={"server.address": "api.openai.com"}) for one in bill))
    cause = only_cause(ledger, all_formats(bill, DAYS)[OPENAI].files)
    assert (cause.commands, f"your own entry ({MINI} " in cause.next_step) == ([], True)


def test_an_own_entry_with_a_later_start_is_corrected(cli, send, follow_advice):
    bill = paying({MINI: ".8 .8 .8"})
    assert cli("prices", "set", MINI, "--provider", "openai", "--discount", "10%", "--from", "2026-12-15").status == 0
    send(*map(span_of, bill))
    follow_advice(all_formats(bill, DAYS)[OPENAI].files)


def test_no_command_overrides_an_alias(cli, send, ledger):
    bill = paying({MINI: ".8 .8"})
    assert cli("prices", "set", "prod", "--same-as", "gpt-5-mini").status == 0
    assert cli("prices", "set", "gpt-5-mini", "--input", "1", "--output", "3").status == 0
    send(*(span_of(one, model="prod") for one in bill))
    cause = only_cause(ledger, all_formats(bill, DAYS)[OPENAI].files)
    assert (cause.commands, "Correct the price of gpt-5-mini" in cause.next_step) == ([], True)


def test_no_command_prices_calls_that_asked_for_the_model_and_got_another(send, ledger):
    """The call is of the second day only, but one entry would cover both."""
    bill, other = paying({LARGE: ".8 .8"}), billed(MINI, 1)
    send(*map(span_of, bill), span_of(other, model=LARGE, more={"gen_ai.response.model": MINI}))
    cause = only_cause(ledger, all_formats(bill_of(*bill, other), DAYS)[OPENAI].files)
    assert (cause.commands, f"which are of {MINI}" in cause.next_step) == ([], True)


def test_in_a_large_ledger_it_says_that_a_sample_was_tried(send, ledger, monkeypatch):
    monkeypatch.setattr("spanledger.ledger.reconciling.ledger_side._CALLS_READ", 2)
    send(*map(span_of, bill := paying({MINI: ".8 .8"})))
    cause = only_cause(ledger, all_formats(bill, DAYS)[OPENAI].files)
    assert (len(cause.commands), "a sample of its calls" in cause.next_step) == (2, True)


def test_a_rate_that_the_bill_does_not_show_stays_as_it_is(send, ledger):
    bill = bill_of(*(billed(MINI, day, share=Decimal("1.1")) for day in (0, 1)))
    send(*map(span_of, bill))
    cause = only_cause(ledger, all_formats(bill, DAYS)[OPENAI].files)
    assert "The bill shows $0.275 input, $2.2 output per million tokens on" in cause.next_step
    assert "--input 0.275 --output 2.2 --cache-read 0.025 " in cause.commands[0]


def test_a_discount_beside_missing_calls_in_costs_without_line_items(send, ledger):
    """A call costs $0.225 on gpt-5, less 20%, and $0.045 on gpt-5-mini."""
    shares = {LARGE: Decimal(".8"), MINI: Decimal(1)}
    bill = bill_of(*(billed(model, day, share=shares[model]) for model in shares for day in range(7) for _ in range(2)))
    send(*(span_of(one) for one in bill if one is not bill.of(model=MINI, day=WEEK[2])[0]))
    usage, costs = openai.buckets(bill, "completions", WEEK), openai.buckets(bill, "costs", WEEK, ())
    found = ledger.reconcile([("export", openai.json_download(one).encode()) for one in (usage, costs)])
    assert (found.billed_usd, found.shortfall_usd, found.excess_usd, found.accounted_pct) == (
        3.15,
        0.045,
        0.63,
        98.5714,
    )
    assert [(one.verdict, len(one.rows), one.shortfall_usd, one.excess_usd, one.commands) for one in found.causes] == [
        ("price_differs", 7, 0, 0.63, []),
        ("calls_missing", 1, 0.045, 0, []),
    ]


def planted_week(chance, models):
    """A bill in which each model has a contract for some days, and the requests of it that the ledger gets.

    On one day a request is lost, and on one day another project pays its own price.
    """
    bill, recorded = bill_of(), bill_of()
    for model in models:
        first, last = chance.choice([(0, 6), (0, 3), (3, 6), (2, 5)])
        share = Decimal(chance.choice([".8", ".875", ".93", "1.1"]))
        contract = chance.choice([{"share": share}, {"share": share}, {"output_share": share}, {}])
        most_output, day_of_loss = chance.choice([9_000, 3_000_000]), chance.randrange(7)
        day_of_two_prices = chance.randrange(7)
        for day in range(7):
            for number in range(3):
                counts = (chance.randrange(100_000, 190_000), chance.randrange(most_output // 3, most_output))
                usage = Usage(*counts, chance.randrange(30_000, 60_000), 20_000 * model.startswith("claude"))
                terms = contract if first <= day <= last else {}
                if (day, number) == (day_of_two_prices, 2):
                    terms = {"owner": "lab", "share": Decimal(".6")}
                bill.append(billed(model, day, usage, **terms))
                recorded += bill[-1:] * bool(number or day != day_of_loss)
    return bill, recorded


EXACT_BY_KIND = (OPENAI, "OpenAI both CSVs", "OpenAI cost CSV 2026-09", ADMIN, "Anthropic Analytics API")
OTHERS = (
    CONSOLE,
    "Anthropic cost CSV 2026-08",
    "OpenAI cost CSV 2025-10",
    "OpenAI ungrouped CSVs",
    "OpenRouter CSV",
    "OpenRouter API",
)
MODELS = {"OpenAI": (LARGE, MINI, SMALL), "Anthropic": (SONNET, HAIKU), "OpenRouter": (ROUTED, "openai/gpt-5-mini")}


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("export", [*EXACT_BY_KIND, *OTHERS])
def test_following_all_advice_never_ends_with_a_price_that_was_not_charged(export, seed, cli, send, ledger):
    models = MODELS[export.split()[0]]
    bill, recorded = planted_week(random.Random(f"{export} {seed}"), models)
    # The export says nothing of these days, on which the list price is charged.
    outside = [billed(model, day) for model in models for day in (-1, 7)]
    send(*map(span_of, [*recorded, *outside]))
    files = all_formats(bill, WEEK)[export].files
    for _ in range(2):  # advice that has been followed must not give rise to worse
        paste(cli, found := ledger.reconcile(files, tolerance="0.1%"))
        within_tolerance = 0.001 * found.billed_usd
        for side in ("shortfall_usd", "excess_usd"):
            in_causes = sum(getattr(cause, side) for cause in found.causes)
            assert in_causes == pytest.approx(getattr(found, side), abs=within_tolerance)

    costs = {call["response_id"]: call["estimated_cost_usd"] for call in ledger.export("calls")}
    for one in (*recorded, *outside):
        charged, listed = one.usd(), replace(one, share=1, output_share=None).usd()
        is_whole_day = len(recorded.of(model=one.model, day=one.day, owner="shop")) == 3
        right = (
            [charged] if export in EXACT_BY_KIND and is_whole_day else [charged, listed] if is_whole_day else [listed]
        )
        assert costs[one.id] in [pytest.approx(float(usd), abs=1e-9) for usd in right], one
