"""Every grouping and filter, against a plain Python sum over the calls that were sent."""

import random
from collections import Counter
from datetime import timedelta

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from spanledger.ledger import Ledger
from spanledger.ledger.store import PruneSelection, Store
from tests.support.spans import batch_of, request
from tests.support.spend import DIMENSIONS, OF_MODEL, START, Traffic, added_up, check_answer, figures_of


@pytest.fixture(scope="module")
def delivered(new_database):
    store, traffic = Store(new_database()).open(create=True), Traffic(random.Random(1), tasks=300)
    for spans in traffic.deliveries:
        store.append(batch_of(request(*spans, run=None)))
        store.catch_up()
    yield store, traffic.calls
    store.close()


@pytest.fixture(scope="module", params=["sql", pytest.param("clickhouse", marks=pytest.mark.programs)])
def filled(request, delivered, tmp_path_factory):
    """The calls, and a check of one question about them."""
    store, calls = delivered
    analytics = request.param == "clickhouse" and f"chdb:{tmp_path_factory.mktemp('copy')}"

    def check(*question):
        report = check_answer(ledger, calls, *question)
        assert (report.engine, report.lag_seconds) == (request.param, 0)

    with Ledger(store, analytics=analytics) as ledger:
        check.ledger = ledger
        yield check, calls


@pytest.mark.parametrize("dimension", DIMENSIONS)
def test_each_dimension(filled, dimension):
    check, _ = filled
    check([dimension])


IN_SUMS = ["day", "month", *OF_MODEL, "service", "environment"]
minutes = st.integers(-2, 12).map(lambda day: day * 1440) | st.integers(0, 10 * 1440)


@settings(max_examples=80, phases=[Phase.generate])
@given(data=st.data(), names=st.sampled_from([DIMENSIONS, IN_SUMS]), times=st.lists(minutes, max_size=2, unique=True))
def test_any_question(filled, data, names, times):
    check, calls = filled
    dimensions = data.draw(st.lists(st.sampled_from(names), max_size=3, unique=True))
    one_filter = st.tuples(st.sampled_from(names), st.booleans(), st.integers(0, len(calls) - 1))
    filters = [(name, equals, calls[at][name]) for name, equals, at in data.draw(st.lists(one_filter, max_size=3))]
    bounds = [START + timedelta(minutes=minute) for minute in sorted(times)]
    since, until = [*bounds, None, None][:2] if data.draw(st.booleans()) else [None, None, *bounds][-2:]
    check(dimensions, filters, since, until)


@pytest.mark.parametrize("dimensions", [["tag:customer", "agent"], ["day", "user", "node"], ["run", "tool"]])
@pytest.mark.parametrize("top", [1, 7])
def test_subtotals_cover_unlisted_groups_and_the_rests_make_up_the_total(delivered, dimensions, top):
    store, calls = delivered
    report, first = Ledger(store).usage(dimensions, top=top), dimensions[0]
    listed = {tuple(item.keys.values()) for item in report.items}
    unlisted = [call for call in calls if tuple(call[name] for name in dimensions) not in listed]
    firsts = [subtotal.keys[first] for subtotal in report.subtotals]

    def cost(totals):
        return totals and figures_of(totals, 0)["cost"]

    assert Counter(firsts) == Counter({keys[0] for keys in listed})
    for value, subtotal in zip(firsts, report.subtotals, strict=True):
        expected = added_up([call for call in calls if call[first] == value])
        assert figures_of(subtotal, expected["tasks"]) == expected
        assert cost(subtotal.rest) == added_up([call for call in unlisted if call[first] == value])["cost"]
    assert cost(report.rest) == added_up(unlisted)["cost"]
    assert cost(report.beyond_subtotals) == added_up([call for call in unlisted if call[first] not in firsts])["cost"]


@pytest.mark.parametrize("most", [1, 10, 40])
def test_a_long_answer_by_time_has_whole_days(delivered, monkeypatch, most):
    store, calls = delivered
    monkeypatch.setattr("spanledger.ledger.reports.listing.USUAL_GROUPS", most)
    groups = {(call["user"], call["day"], call["agent"]) for call in calls}
    sizes = sorted(Counter(day for _, day, _ in groups).items(), reverse=True)
    days = [day for at, (day, _) in enumerate(sizes) if not at or sum(size for _, size in sizes[: at + 1]) <= most]
    found = Ledger(store).usage(["user", "day", "agent"])
    assert {tuple(item.keys.values()) for item in found.items} == {keys for keys in groups if keys[1] in days}
    assert found.rest.group_count == len(groups) - len(found.items)


def test_the_ledger_answers_for_subjects_which_the_copy_lacks(filled):
    check, calls = filled
    number = next(call["task"] for call in calls if call["cost"] and call["status"] == "completed")
    found = check.ledger.usage("subject", where=f"subject={number}.py")
    assert [(item.keys, figures_of(item, 1)) for item in found.items] == [
        ({"subject": f"{number}.py"}, added_up([call for call in calls if call["task"] == number]))
    ]
    assert found.engine == "sql"
    check(["day"])  # the copy is not taken for broken


def test_the_sums_by_day_stay_right_after_late_spans_a_rebuild_and_a_prune(store, ledger):
    traffic = Traffic(random.Random(2), tasks=60)
    middle = START + timedelta(days=2, hours=5)

    def check_sums(calls):
        for dimensions in (["day"], ["model", "service"], ["month", "provider", "environment"]):
            check_answer(ledger, calls, dimensions)
            check_answer(ledger, calls, dimensions, since=middle)

    for spans in traffic.deliveries:
        store.append(batch_of(request(*spans, run=None)))
        store.catch_up()
    check_sums(traffic.calls)
    store.rebuild()
    check_sums(traffic.calls)
    store.prune(PruneSelection(run_id="nightly"))
    check_sums([call for call in traffic.calls if call["run"] != "nightly"])
