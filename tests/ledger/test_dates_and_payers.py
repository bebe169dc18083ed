"""When money was spent, and whose it is. gpt-5-mini costs $0.25 a million input tokens, so a call here costs $1."""

from datetime import datetime

import pytest

from spanledger.ledger import BadInput
from spanledger.ledger.reports import parameters
from spanledger.ledger.store import PruneSelection
from tests.support.remains import marks_in
from tests.support.spans import BASE_NS, Span, agent, chat, run_marker, task
from tests.support.spend import minutes_ago
from tests.support.terminal import run_command

MINUTE = 60_000
DECEMBER = -24 * 1440 * MINUTE
REMOTE_PARENT = 0x300
CUSTOMER = "spanledger.tag.customer"


def dollar(parent, at=10, dollars=1, **options):
    return chat(parent, at, at + 5, (4_000_000 * dollars, 0), **options)


def spend_by(ledger, dimension, **asked):
    return {item.keys[dimension]: item.estimated_cost_usd for item in ledger.usage(dimension, **asked).items}


@pytest.fixture
def turn_of_the_month(send):
    early, late, both = (task(name, DECEMBER - MINUTE, DECEMBER + MINUTE) for name in ("early", "late", "both"))
    send(run_marker("run_start", DECEMBER - MINUTE), run_marker("run_end", DECEMBER - 1))
    send(early, dollar(early, DECEMBER - 10), late, dollar(late, DECEMBER, 2))
    send(both, dollar(both, DECEMBER - 20, 4), dollar(both, DECEMBER + 20, 8))


@pytest.mark.parametrize(
    ("asked", "dollars", "subjects"),
    [
        ({"since": "2026-12-01"}, 10, {"late", "both"}),
        ({"where": "month=2026-12"}, 10, {"late", "both"}),
        ({"until": "2026-12-01"}, 5, {"early", "both"}),
    ],
)
def test_money_is_dated_by_its_call(turn_of_the_month, ledger, asked, dollars, subjects):
    assert ledger.usage(**asked).total.estimated_cost_usd == dollars
    assert sum(call["estimated_cost_usd"] for call in ledger.export("calls", **asked)) == dollars
    assert {row["subject_path"] for row in ledger.export("tasks", **asked)} == subjects
    assert {row.subject_path for row in ledger.tasks(**asked).items} == subjects


@pytest.mark.parametrize("is_settled", [True, False])
def test_a_prune_leaves_every_task_that_has_a_later_call(turn_of_the_month, store, ledger, is_settled):
    if is_settled:
        store.catch_up()
    store.prune(PruneSelection(before_ns=BASE_NS + DECEMBER * 10**6))
    assert spend_by(ledger, "month") == {"2026-11": 4, "2026-12": 10}
    assert ledger.run_summary("r").status == "completed"


@pytest.mark.parametrize("is_settled", [True, False])
def test_a_prune_leaves_a_task_that_has_a_later_gap(send, store, ledger, is_settled):
    turn = task(start=DECEMBER - MINUTE, end=DECEMBER + MINUTE)
    send(turn, dollar(turn, DECEMBER - 10), Span("answer", DECEMBER, DECEMBER + 5, {"acme.tokens_in": 700}, turn))
    if is_settled:
        store.catch_up()
    store.prune(PruneSelection(before_ns=BASE_NS + DECEMBER * 10**6))
    assert ledger.usage(since="2026-12-01").total.gaps.unread_usage == 1


def test_a_prune_within_a_minute_goes_by_single_calls(send, store, ledger):
    turn = task()
    send(turn, dollar(turn, 10), dollar(turn, 30))
    store.prune(PruneSelection(before_ns=BASE_NS + 20 * 10**6))
    assert ledger.usage().total.estimated_cost_usd == 2


@pytest.mark.parametrize("since", ["1h", "7d", "yesterday"])
def test_a_span_from_the_future_is_not_recent(send, ledger, since):
    in_2200, from_a_fast_clock = minutes_ago(-174 * 525_960), minutes_ago(-0.1)
    send(dollar(None, minutes_ago(30)), dollar(None, in_2200, 2), dollar(None, minutes_ago(-3000), 4))
    send(*([] if since == "yesterday" else [dollar(None, from_a_fast_clock, 8)]))
    recent = 1 if since == "yesterday" else 9
    assert ledger.usage(since=since).total.estimated_cost_usd == recent
    assert sum(call["estimated_cost_usd"] for call in ledger.export("calls", since=since)) == recent
    assert ledger.usage(since="2026-01-01").total.estimated_cost_usd == recent + 6


@pytest.mark.parametrize("root", [agent, task])
@pytest.mark.parametrize(("dimension", "attribute"), [("tag:customer", CUSTOMER), ("user", "user.id")])
def test_calls_for_different_payers_are_charged_to_each_and_others_to_neither(send, ledger, root, dimension, attribute):
    batch = root()
    send(batch, dollar(batch, 10, 1, more={attribute: "acme"}), dollar(batch, 20, 2, more={attribute: "globex"}))
    send(dollar(batch, 30, 4))
    assert spend_by(ledger, dimension) == {"acme": 1, "globex": 2, None: 4}
    report = ledger.usage(where=f"{dimension}=globex")
    assert (report.total.estimated_cost_usd, report.hints) == (2, [])
    (row,) = ledger.tasks(where=f"{dimension}=globex").items
    assert (row.tags, row.user, row.estimated_cost_usd) == ({}, None, 7)


@pytest.mark.parametrize(("dimension", "attribute"), [("tag:customer", CUSTOMER), ("user", "user.id")])
def test_the_first_entry_point_of_a_trace_does_not_pay_for_the_others(send, ledger, dimension, attribute):
    caller = Span("in another service", 0, 100)
    payers = {1: "acme", 2: "globex", 4: None}
    send(*(dollar(caller, 10 * n, n, more={attribute: payer}, flags=REMOTE_PARENT) for n, payer in payers.items()))
    assert spend_by(ledger, dimension) == {"acme": 1, "globex": 2, None: 4}
    assert ledger.usage().total.complete


def test_a_call_has_its_own_tags_then_its_tasks_then_its_resources(send, ledger):
    turn = task(more={CUSTOMER: "acme"}, resource={"spanledger.tag.team": "search"})
    of_worker = {"service.name": "worker", "spanledger.tag.team": "mail", CUSTOMER: "nobody"}
    send(turn, dollar(turn, 10, 1), dollar(turn, 20, 2, more={CUSTOMER: "globex"}))
    send(dollar(turn, 30, 4, resource=of_worker))
    assert spend_by(ledger, "tag:customer") == {"acme": 5, "globex": 2}
    assert spend_by(ledger, "tag:team") == {"search": 3, "mail": 4}
    assert ledger.tasks().items[0].tags == {"customer": "acme", "team": "search"}


def test_any_of_the_applications_spans_for_a_call_can_name_its_payer_and_a_gateways_cannot(send, ledger):
    turn = task(more={CUSTOMER: "acme"})
    outer, client = dollar(turn, 10, 1, id="resp_1"), dollar(turn, 20, 2, id="resp_2")
    inner = dollar(outer, 10, 1, id="resp_1", scope="sdk", more={CUSTOMER: "globex"})
    gateway = dollar(client, 20, 2, id="resp_2", more={CUSTOMER: "all"}, resource={"service.name": "gateway"})
    send(turn, outer, inner, client, gateway)
    assert spend_by(ledger, "tag:customer") == {"globex": 1, "acme": 2}


def test_a_long_task_that_grows_keeps_each_calls_payer(send, store, ledger):
    turn = task(end=10**7, more={CUSTOMER: "acme"})
    stamps = {"spanledger.task.id": turn.attributes["spanledger.task.id"], "spanledger.task.inherited": True}
    for first in range(0, 1800, 600):
        own = {number: {CUSTOMER: "globex"} if number % 3 == 0 else {} for number in range(first, first + 600)}
        send(*(dollar(turn, 1000 * number, more=stamps | tags) for number, tags in own.items()))
        store.catch_up()
    assert spend_by(ledger, "tag:customer") == {"globex": 1800}  # the only one so far
    send(dollar(turn, 1000 * 1800, more={**stamps, CUSTOMER: "initech"}))
    assert spend_by(ledger, "tag:customer") == {"globex": 600, "initech": 1, None: 1200}
    send(turn)
    assert spend_by(ledger, "tag:customer") == {"globex": 600, "initech": 1, "acme": 1200}


@pytest.mark.parametrize(("dimension", "attribute"), [("tag:customer", CUSTOMER), ("user", "user.id")])
def test_a_payer_that_only_a_call_names_can_be_erased(
    send, database, store, ledger, capfd, monkeypatch, dimension, attribute
):
    turn = task(run="job-for-globex", more={attribute: "acme"})
    send(turn, dollar(turn, 10, 1), dollar(turn, 20, 2, more={attribute: "globex"}))
    result = run_command(capfd, monkeypatch, "erase", "--where", f"{dimension}=globex", "--yes", "--db", database)
    assert result.status == 0
    assert sorted(spend_by(ledger, dimension).values()) == [1, 2]
    assert marks_in(store, "globex") == set()


def test_a_calls_own_resource_outranks_the_tags_of_another_call(send, ledger):
    batch = Span("batch", 0, 1000)
    of_globex = {"service.name": "worker", CUSTOMER: "globex"}
    send(batch, dollar(batch, 10, more={CUSTOMER: "acme"}), dollar(batch, 30, 2, resource=of_globex))
    assert spend_by(ledger, "tag:customer") == {"acme": 1, "globex": 2}


def test_a_run_that_is_dated_in_the_future_is_not_the_latest(send, ledger):
    send(dollar(None, minutes_ago(-(10**8))), run="wrong clock")
    assert ledger.run_summary().run_id == "wrong clock"
    send(dollar(None, minutes_ago(5)), run="tonight")
    assert ledger.run_summary().run_id == "tonight"


@pytest.mark.parametrize("asked", [{"where": "provider=anthropic"}, {"where": "agent=critic"}, {"since": "2026-12-01"}])
def test_lost_spans_may_be_of_any_model_and_count_when_they_were_lost(send, ledger, asked):
    turn, marker = task(start=DECEMBER - MINUTE, end=DECEMBER + MINUTE), {"marker": "dropped", "dropped_spans": 3}
    lost = Span("lost", DECEMBER, DECEMBER, {f"spanledger.{name}": value for name, value in marker.items()}, turn)
    send(turn, dollar(turn, DECEMBER - 10), lost)
    total = ledger.usage(**asked).total
    assert (total.llm_step_count, total.gaps.dropped_spans, total.complete) == (0, 3, False)


def test_a_month_stands_for_its_start(turn_of_the_month, ledger):
    assert spend_by(ledger, "month", since="2026-12") == {"2026-12": 10}
    assert spend_by(ledger, "month", since=" 2026-11", until="2026-12") == {"2026-11": 5}
    with pytest.raises(BadInput, match=r"such as 2026-12, .* not '2026-13'"):
        ledger.usage(since="2026-13")


@pytest.mark.parametrize(
    ("now", "asked", "since", "until"),
    [
        ("2027-01-01T06:10Z", ("last-month", "this-month"), "2026-12-01", "2027-01-01"),
        ("2028-03-31T23:59Z", ("Last month", "this-month"), "2028-02-01", "2028-03-01"),
        ("2027-01-03T12:00Z", ("last-week", "this-week"), "2026-12-21", "2026-12-28"),
        ("2027-01-04T00:00Z", ("last-week", "this-week"), "2026-12-28", "2027-01-04"),
        ("2027-01-04T00:00Z", ("today", None), "2027-01-04", "2027-01-04T00:01Z"),
        ("2027-01-04T10:00Z", ("7d", None), "2026-12-28T10:00Z", "2027-01-04T10:00Z"),
        ("2027-01-04T10:00Z", ("2026-12-25T08:00:30+01:00", None), "2026-12-25T07:00:30Z", None),
    ],
)
def test_a_period_in_words_has_fixed_dates(monkeypatch, now, asked, since, until):
    monkeypatch.setattr(parameters, "_this_minute", lambda: datetime.fromisoformat(now))
    assert parameters.fixed_period(*asked) == {"since": since, "until": until}
