"""`--fetch`, against a local server that is built from the SDKs' types."""

from datetime import UTC, datetime, timedelta

import pytest
import urllib3

from spanledger.instrumentation import BudgetExceeded, run, task
from spanledger.ledger import BadInput, LedgerError
from spanledger.ledger.reconciling import fetching
from tests.support.billing.admin_api import KEY, AdminApi
from tests.support.billing.bill import midnight
from tests.support.billing.recorded import EMBEDDING, MINI, ROUTED, SONNET, bill_of, billed, differing
from tests.support.provider import Usage

FIRST_DAY = datetime.now(UTC).date() - timedelta(days=5)  # OpenRouter has only recent days
USAGE = {MINI: None, SONNET: None, ROUTED: None, EMBEDDING: Usage(500_000, 0)}
BILL = bill_of(
    *(
        billed(model, usage=usage, owner=owner, when=midnight(FIRST_DAY) + timedelta(days=day, hours=hour))
        for model, usage in USAGE.items()
        for day in range(3)
        for hour, owner in enumerate(("shop", "lab"))
    )
)
KEY_VARIABLES = ("OPENAI_ADMIN_KEY", "ANTHROPIC_ADMIN_KEY", "OPENROUTER_MANAGEMENT_KEY")


@pytest.fixture
def api(monkeypatch):
    for name in KEY_VARIABLES:
        monkeypatch.setenv(name, KEY)
    with AdminApi(BILL) as running:
        yield running


@pytest.fixture
def fetch(api, ledger, waits):
    return lambda provider="openai", **options: ledger.reconcile(
        **{"fetch": provider, "base_url": api.url, "since": FIRST_DAY, **options}
    )


def test_each_provider_is_read_to_its_last_page(api, fetch, record):
    record(*BILL)
    expected = {"openai": (6, 0.33), "anthropic": (3, 2.7), "openrouter": (3, 0.9)}
    for provider, (rows, usd) in expected.items():
        found = fetch(provider, until=FIRST_DAY + timedelta(days=6))  # or a run past midnight would read another page
        assert ([row.verdict for row in found.rows], found.billed_usd) == (["match"] * rows, usd)
        assert all(row.billed.input_tokens for row in found.rows)
    assert (api.paths.count("/organization/costs"), api.paths.count("/v1/organizations/analytics/cost")) == (3, 6)


def test_without_the_analytics_api_anthropics_admin_api_is_asked(api, fetch, record):
    record(*BILL)
    api.has_analytics = False
    found = fetch("anthropic", since="40d")
    assert (found.agrees, found.billed_usd, found.billed_tokens) == (True, 2.7, 660_000)


def test_anthropics_seats_are_not_asked_for_and_its_console_is_no_missing_call(api, fetch, record):
    record(*BILL)
    others = (billed(SONNET, when=midnight(FIRST_DAY), product=product) for product in ("chat", "claude_console"))
    api.bill = bill_of(*BILL, *others)
    found = fetch("anthropic")
    assert (found.agrees, found.billed_usd, found.billed_tokens) == (True, 3.15, 660_000)
    assert [(row.charge, row.verdict) for row in differing(found)] == [("claude console", "not_traced")]
    assert "Seats such as chat are left out" in found.notes[0]


def test_openais_decisions_add_to_the_completions_of_their_model(api, fetch, record):
    api.bill = bill_of(*BILL, billed(MINI, when=midnight(FIRST_DAY), product="decisions"))
    record(*api.bill)
    found = fetch()
    assert (found.agrees, found.rows[0].billed.calls, found.rows[0].billed.input_tokens) == (True, 3, 300_000)


def test_a_day_with_nothing_billed_is_compared_too(fetch, record):
    record(*BILL, billed(SONNET, when=midnight(FIRST_DAY) - timedelta(days=33)))
    found = fetch("anthropic", since="40d")
    assert [row.verdict for row in found.rows] == ["calls_extra", "match", "match", "match"]


def test_what_is_fetched_can_be_narrowed(fetch, record):
    record(*BILL.of(owner="shop"))
    for provider, narrowing, usd in (
        ("openai", {"project": "proj_Shop1"}, 0.165),
        ("openai", {"key": "key_shop", "until": FIRST_DAY + timedelta(days=1)}, 0.055),
        ("anthropic", {"workspace": "wrkspc_shop"}, 1.35),
        ("anthropic", {"key": "apikey_shop"}, 1.35),
    ):
        found = fetch(provider, **narrowing)
        assert (found.agrees, found.billed_usd) == (True, usd)


def test_it_waits_as_long_as_it_is_asked_to(api, fetch, waits):
    in_a_minute = f"{datetime.now(UTC) + timedelta(seconds=60):%a, %d %b %Y %H:%M:%S GMT}"
    api.first_answers = [(429, {"Retry-After": "7"}, {}), (503, {}, {}), (429, {"Retry-After": in_a_minute}, {})]
    assert fetch().billed_usd == 0.33
    assert waits == [7, 2, pytest.approx(50, abs=10)]


def test_a_failure_names_its_cause_and_never_the_key(api, fetch):
    echo = {"error": {"message": f"{KEY} lacks api.usage.read"}}
    for answers, message in (
        ([(401, {}, echo)], "status 401. Check that OPENAI_ADMIN_KEY is an admin key"),
        ([(403, {}, echo)], "lacks api.usage.read"),
        ([(500, {}, echo)] * 5, "the last of 5 attempts"),
        ([(429, {"Retry-After": "3600"}, {})], "asks to wait 3,600 seconds"),
        ([(302, {"Location": f"{api.url}/elsewhere"}, {})], "status 302"),
        ([(200, {}, b"<html>")], "is not JSON"),
        ([(200, {}, {"data": [], "has_more": True, "next_page": "again"})] * 2, "do not come to an end"),
    ):
        api.first_answers = list(answers)
        with pytest.raises(LedgerError, match=message) as failure:
            fetch()
        assert (KEY in str(failure.value), api.first_answers) == (False, [])
    assert "/elsewhere" not in api.paths


def test_what_cannot_work_is_refused_before_any_request(api, fetch, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_ADMIN_KEY")
    for options, message in (
        ({"fetch": "anthropic"}, "Set ANTHROPIC_ADMIN_KEY to an admin key"),
        ({"fetch": "google"}, "not from 'google'"),
        ({"since": None}, "say from when"),
        ({"fetch": "openrouter", "since": "90d", "until": "60d"}, "only the last 30 completed UTC days"),
        ({"base_url": api.url.removeprefix("http://")}, "must look like https://host/path"),
    ):
        with pytest.raises(BadInput, match=message):
            fetch(**options)
    assert api.paths == []


def test_a_request_to_loopback_passes_no_proxy(fetch, monkeypatch):
    with AdminApi(BILL) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert (fetch().billed_usd, proxy.paths) == (0.33, [])


def test_a_key_is_not_sent_unencrypted_beyond_this_machine():
    with pytest.raises(BadInput, match="unencrypted"):
        fetching.AdminClient("http://gateway.invalid", KEY, "OPENAI_ADMIN_KEY", {})


def test_in_an_instrumented_process_fetching_is_not_counted_flagged_or_stopped(api, fetch, ledger, tracing, exported):
    """The meter watches urllib3, and some of these paths end in /completions, /embeddings and /messages."""
    api.first_answers = [(500, {}, {}), (429, {}, {})]
    with run("audit"), task(max_cost=0):
        spans_before = len(exported.get_finished_spans())
        found = [fetch(provider).billed_usd for provider in ("openai", "anthropic", "openrouter")]
        api.has_analytics = False
        found.append(fetch("anthropic").billed_usd)
        assert len(exported.get_finished_spans()) == spans_before
    tracing.flush()
    assert found == [0.33, 2.7, 0.9, 2.7]
    summary = ledger.run_summary("audit")
    assert (summary.llm_step_count, summary.complete) == (0, True)
    assert [name for name, count in (*summary.gaps, *summary.caveats) if count] == []

    with task(max_cost=0), pytest.raises(BudgetExceeded):  # which shows that the meter was watching
        urllib3.PoolManager().request(
            "POST", f"{api.url}/v1/chat/completions", body='{"model": "gpt-5", "messages": []}'
        )
