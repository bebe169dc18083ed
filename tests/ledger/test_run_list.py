"""Searching and filtering the list of runs."""

import random
from typing import get_args

import pytest

from spanledger.ledger import BadInput, NotFound
from spanledger.ledger.models import RunStatus
from tests.support.spans import Span, chat, run_marker, task


def ids(ledger, **filters):
    return [run.run_id for run in ledger.runs(**filters).items]


def test_a_search_is_for_plain_text_in_either_case(send, ledger):
    names = ["Nightly-1", "nightly_2", "100%", "a/b\\c", "夜間"]
    send(*(task(start=-position, run=name) for position, name in enumerate(names)))
    assert ids(ledger, search=" NIGHT ") == ["Nightly-1", "nightly_2"]
    assert ids(ledger, search="night", limit=1, offset=1) == ["nightly_2"]
    assert ids(ledger, search="") == names
    for text, found in {"_": names[1:2], "%": names[2:3], "/b\\": names[3:4], "間": names[4:], "\0": []}.items():
        assert ids(ledger, search=text) == found


def test_chat_is_the_work_that_names_no_run(send, ledger):
    bare = chat(None, 50, 60)
    send(bare, task(start=40, session="talk"), task(start=30, run="eval", session="case-1"), run=None)
    send(run_marker("run_start", 20), task(start=21, session="same"), run="same")
    send(task(start=10), run="nightly")
    assert ids(ledger, kind="chat") == [bare.trace_id, "talk"]
    assert ids(ledger, kind="batch") == ["eval", "same", "nightly"]
    assert ids(ledger, kind="batch", status="completed", search="e") == ["eval"]


def test_a_run_that_ended_well_is_judged_by_its_tasks_if_none_completed(send, ledger):
    endings = {"all": ["failed", "failed"], "some": ["failed", "completed"], "stopped": ["cancelled"], "idle": []}
    for name, statuses in endings.items():
        work = [task(more={"spanledger.task.status": status}) for status in statuses]
        send(run_marker("run_start", 0), *work, run_marker("run_end", 2000, status="completed"), run=name)
    assert {run.run_id: (run.status, run.outcome) for run in ledger.runs().items} == {
        "all": ("completed", "failed"),
        "some": ("completed", "completed"),
        "stopped": ("completed", "cancelled"),
        "idle": ("completed", "completed"),
    }
    assert ids(ledger, status="failed") == ["all"]


@pytest.mark.parametrize(
    ("markers", "status"),
    [
        ("a, a failed, b, b completed", "completed"),
        ("a, a completed, b, b cancelled", "cancelled"),
        ("a, b, c, a cancelled, b failed, c completed", "failed"),
        ("a, a failed, b", "open"),
        ("a failed, b completed, a", "failed"),  # no end follows the last start, so all count
    ],
)
def test_the_worst_end_of_the_last_attempt_decides(send, ledger, markers, status):
    for at, marker in enumerate(markers.split(", ")):
        execution, _, ending = marker.partition(" ")
        send(run_marker("run_end" if ending else "run_start", at, execution=execution, status=ending or None))
    run = ledger.run_summary("r")
    assert (run.status, run.ended_at is None, run.gaps.open_runs) == (status, status == "open", status == "open")


def test_the_filter_agrees_with_the_outcome_that_each_run_shows(send, ledger):
    chance, spans = random.Random(14), []
    for run in map(str, range(250)):
        for _ in range(chance.choice([0, 0, 1, 2, 3, 4])):
            kind, status = chance.choice(["run_start", "run_end", "run_end"]), chance.choice(get_args(RunStatus))
            execution = chance.choice(["a", "a", "b", None])
            spans.append(run_marker(kind, chance.randrange(4), execution=execution, status=status, run=run))
        for status in chance.sample(["completed", "failed", "skipped", "cancelled", "interrupted", None], k=2):
            work = task(run=run, more={"spanledger.task.status": status})
            if chance.random() < 0.7:
                spans.append(work if status else chat(work, more={"spanledger.run.id": run}))
    send(*spans)
    everything = ledger.runs(limit=500).items
    for outcome in get_args(RunStatus):
        expected = [run.run_id for run in everything if run.outcome == outcome]
        assert expected
        assert ids(ledger, status=outcome, limit=500) == expected


@pytest.mark.parametrize("bad", [{"status": "red"}, {"kind": "nightly"}, {"search": "x" * 513}])
def test_a_bad_filter_is_refused(ledger, bad):
    with pytest.raises(BadInput, match=next(iter(bad))):
        ledger.runs(**bad)


def test_a_ledger_without_runs_says_what_arrived(send, ledger):
    with pytest.raises(NotFound, match=r"^The ledger has no runs yet\.$"):
        ledger.run_summary()
    send(Span("GET /", 0, 5, scope="flask"), Span("SELECT", 1, 2, scope="flask"), run=None)
    with pytest.raises(NotFound, match=r"2 spans have arrived, but no GenAI span.*'shop'.*'flask'.*instrument\(\)"):
        ledger.run_summary()
