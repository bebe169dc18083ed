"""Spend over time, as the page's chart gets it."""

import pytest

from spanledger.ledger.reports.parameters import period_of
from spanledger.ledger.reports.questions import parse_question
from spanledger.ledger.reports.usage import MAX_BARS, timeline
from tests.support.spans import chat, task

HOUR = 3_600_000
DAY = 24 * HOUR


@pytest.fixture
def chart(store):
    def ask(*group_by, since=None, until=None):
        with store.reading() as snapshot:
            question = parse_question(snapshot, group_by=group_by, period=period_of(since, until))
            return timeline(snapshot.usage.groups, question, "tokens")

    return ask


@pytest.mark.parametrize(
    ("length", "period", "first", "count"),
    [
        (5 * HOUR, "hour", "2026-12-01T01:00Z", 6),
        (9 * DAY, "day", "2026-11-22", 10),
        (730 * DAY, "month", "2024-12", 25),
    ],
)
def test_the_period_suits_the_length_and_quiet_ones_keep_their_place(send, chart, length, period, first, count):
    last = -24 * DAY + 6 * HOUR
    send(chat(None, last - length, last - length + 1), chat(None, last, last + 1))
    found = chart("model")
    assert (found.period, found.bars[0].period, len(found.bars)) == (period, first, count)
    assert [bar.parts for bar in found.bars if bar.totals] == [[110, 0], [110, 0]]


def test_a_period_with_unknown_spend_is_not_a_quiet_one(send, chart):
    send(chat(None, -24 * DAY, -24 * DAY + 1, (None, None)))
    bars = chart("day", since="2026-11-30", until="2026-12-03").bars
    assert [bar.totals and bar.totals.complete for bar in bars] == [None, False, None]


def test_a_long_chart_keeps_its_latest_bars_and_says_so(send, chart):
    send(chat(None, -24 * DAY, -24 * DAY + 1))
    found = chart("hour", since="1999-01-01", until="2026-12-02")
    assert (found.is_cut, len(found.bars), found.bars[-1].period) == (True, MAX_BARS, "2026-12-01T23:00Z")


def test_tasks_can_be_kept_by_whether_they_are_complete(send, ledger):
    priced, unpriced = task("priced"), task("unpriced")
    send(priced, chat(priced), unpriced, chat(unpriced, model="home-made"))
    for complete, subject in ((True, "priced"), (False, "unpriced")):
        page = ledger.tasks(complete=complete, limit=1)
        assert ([row.subject_path for row in page.items], page.task_count) == ([subject], 1)
