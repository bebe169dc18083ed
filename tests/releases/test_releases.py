"""The two promises to each release: its databases open whole, and programs written against it keep working."""

import gzip
import json
import re
from collections import Counter
from copy import deepcopy
from pathlib import Path

import psycopg
import pytest

from spanledger.ledger import Ledger
from spanledger.ledger.figures import TASK_FLAGS
from spanledger.ledger.store import PruneSelection, Store
from tests.releases.answers import answers_of
from tests.releases.surface import documented, surface
from tests.support.spans import batch_of, chat, request, task, tool
from tests.support.terminal import run_command

FOLDER = Path(__file__).parent
RELEASES = sorted(path.parent for path in FOLDER.glob("*/surface.txt"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)

FLAGS = ("gaps", "caveats", "lacks", "advice", "complete", "warnings")

# Each line that has left the public surface, with the words by which CHANGELOG.md names that change.
DELIBERATE_BREAKS = {
    "command spanledger demo --db = 'spanledger.db'": "`spanledger-demo.db`",
    "command spanledger demo --db from $SPANLEDGER_DATABASE": "`demo` ignores `SPANLEDGER_DATABASE`",
    "command spanledger prices export --displaced": "`prices export --displaced`",
    "command spanledger prices export --displaced = False": "`prices export --displaced`",
    "command spanledger prune --run VALUE": "`prune --run ID`",
    "python spanledger.instrumentation.UsageSpanProcessor(content) = True": "`UsageSpanProcessor`",
    "route GET /api/usage gives .group_by: string": "`group_by` in an answer of `usage`",
    "route GET /api/usage gives .items[].key: null": "a group's `key`",
    "route GET /api/usage gives .items[].key: string": "a group's `key`",
}


def restore(release, database):
    """Returns the answers that the release gave."""
    if database.startswith("postgresql://"):
        with psycopg.connect(database) as connection:
            connection.execute(gzip.decompress((release / "postgresql.sql.gz").read_bytes()))
        kind = "postgresql"
    else:
        Path(database).write_bytes(gzip.decompress((release / "sqlite.gz").read_bytes()))
        kind = "sqlite"
    return under_current_names(json.loads(gzip.decompress((release / f"{kind}-answers.json.gz").read_bytes())))


def under_current_names(answers):
    """Moves the value of each deleted field to the field that CHANGELOG.md names in its place."""
    for question, answer in answers.items():
        if question.startswith("usage "):
            dimensions = answer.setdefault("dimensions", answer["group_by"].split(","))
            assert answer.pop("group_by") == ",".join(dimensions)
            for group in answer["items"]:
                if len(dimensions) == 1:
                    assert group.setdefault("keys", {dimensions[0]: group["key"]}) == {dimensions[0]: group["key"]}
                del group["key"]
        elif question.startswith("task ") and "result_chars" in answer:
            answer["step_chars"] = answer.pop("result_chars")
    return answers


def differences(old, new, path="", ignore=()):
    """Fields and dimensions may be added. The wording of advice may change, and so may the order of values."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old.keys() - {*ignore, *(["message"] if ".advice" in path else [])}:
            yield from differences(old[name], new.get(name, "<missing>"), f"{path}.{name}", ignore)
    elif path == ".dimensions.items":
        by_name = ({one["name"]: one | {"values": sorted(one["values"])} for one in side} for side in (old, new))
        yield from differences(*by_name, f"{path}[]", ignore)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{index}]", ignore)
    elif old != new:
        yield f"{path}: {old!r} became {new!r}"


def corrected(answers, **learnt):
    """A release's answers as they should have been, worked out from its other answers."""
    answers = deepcopy(answers)
    skipped = [learnt | row for row in answers["export tasks"] if row["status"] == "skipped"]
    for question, answer in answers.items():
        if question.startswith("summary "):  # A model's row did not show the gaps of its tasks.
            rows = answers[f"rows {answer['run_id']}"]["items"]
            for model in answer["models"]:
                its_calls = (call for call in answers["export calls"] if _model_of(call) == _model_of(model))
                its_tasks = {call["task_id"] for call in its_calls}
                for gap in TASK_FLAGS:
                    model["gaps"][gap] = sum(row["gaps"][gap] for row in rows if row["task_id"] in its_tasks)
                model["complete"] = not any(model["gaps"].values())
        elif question.startswith("usage by ") and not {"model", "provider"} & set(re.split("[ ,_]", question)):
            name = question.removeprefix("usage by ")  # Its groups left out the tasks that made no call.
            for key, count in Counter(_value_of(name, row) for row in skipped).items():
                if not (group := next((item for item in answer["items"] if item["keys"] == {name: key}), None)):
                    answer["items"].append(group := {"keys": {name: key}, "task_count": 0, "estimated_cost_usd": 0})
                    answer["group_count"] += 1
                group["task_count"] += count
    return answers


def _model_of(one):
    return one["model_provider"], one["model_name"]


def _value_of(dimension, row):
    at = row["created_at"]
    values = {"hour": f"{at[:13]}:00Z", "day": at[:10], "month": at[:7], "run": row["run_id"]}
    return (row | values | {f"tag:{name}": value for name, value in row["tags"].items()}).get(dimension)


def raised_flags(answers):
    summaries = {question: answer for question, answer in answers.items() if question.startswith("summary ")}
    return {(question, one["name"]) for question, summary in summaries.items() for one in summary["advice"]}


@each_release
def test_a_released_ledger_opens_with_its_old_answers_and_rebuilds_to_its_old_figures(
    release, database, capfd, monkeypatch
):
    old = restore(release, database)
    assert len(old) > 50
    assert list(differences(corrected(old), answers_of(database))) == []

    assert run_command(capfd, monkeypatch, "rebuild", "--db", database).status == 0
    rebuilt = answers_of(database)
    assert list(differences(corrected(old, service="shop"), rebuilt, ignore=(*FLAGS, "prices_as_of"))) == []
    assert raised_flags(old) <= raised_flags(rebuilt)


@each_release
def test_a_released_ledger_has_no_tier_no_tool_and_no_size_of_a_gap_until_it_is_rebuilt(release, database):
    restore(release, database)
    store = Store(database).open(create=False)
    with Ledger(store) as ledger:
        rows = list(ledger.export("tasks"))
        assert {(row["complete"], row["missing_cost_usd"]) for row in rows} == {(True, 0), (False, None)}
        calls = list(ledger.export("calls"))
        assert {call["missing_cost_usd"] for call in calls if call["status"] == "cut_off"} == {None}
        assert {(call["tier"], call["tool"]) for call in calls} == {(None, None)}
        by_tier, no_batches = ledger.usage("tier"), PruneSelection(where=ledger.removal_filters("tier!=batch")[0])
        assert [group.keys["tier"] for group in by_tier.items] == [None]
        assert ["spanledger rebuild" in hint for hint in by_tier.hints] == [True]
        assert ledger.usage("tool", since="2100-01-01").hints == ledger.usage("model").hints == []
        assert ledger.removal_extent(no_batches, 0).task_count == 0

        store.rebuild()
        assert ledger.usage("tier").hints == ledger.usage("run", where=["tier=", "run!=damaged"]).items == []
        assert ledger.usage("tool", where="tool!=").total.tool_call_count == ledger.usage().total.tool_call_count > 0
        assert ledger.removal_extent(no_batches, 0).task_count > 0


@each_release
def test_a_turn_of_a_released_ledger_is_still_the_original_of_a_replay(release, database):
    before = restore(release, database)["session chat-1"]["session"]
    store, replay = Store(database).open(create=False), task(None, 9000, 9500, session="chat-1")
    replay.trace_id = "f" * 32  # the frozen traces have low ids
    store.append(batch_of(request(replay, chat(replay, 9010, 9100, more={"spanledger.metric_key": "k1"}), run=None)))
    with Ledger(store) as ledger:
        assert ledger.session_usage("chat-1").session.total_tokens == before["total_tokens"]


@each_release
def test_a_gateway_that_reports_after_the_upgrade_is_held_against_the_released_calls(release, database):
    before = restore(release, database)["summary nightly-1"]
    claude = {"model": "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "provider": "anthropic", "id": "msg_nightly-1"}
    gateway = {"scope": "gateway", "resource": {"service.name": "gateway"}}
    store, counted = Store(database).open(create=False), []
    with Ledger(store) as ledger:
        for spans in (
            [
                chat(None, 110, 190, (900, 50), trace_id="d" * 32, **claude, **gateway),
                tool(None, 31, 44, id="call_1", trace_id="e" * 32, **gateway),
            ],
            [chat(None, 10**9, 10**9 + 80, (900, 50), trace_id="f" * 32, **claude, **gateway)],
        ):
            store.append(batch_of(request(*spans, run="nightly-1")))
            now = ledger.run_summary("nightly-1")
            more = [now[name] - before[name] for name in ("llm_step_count", "tool_call_count")]
            counted.append((*more, now.caveats.possible_duplicates))
    assert counted == [(0, 0, 0), (1, 0, 1)]


def test_the_public_surface_only_grows_but_for_the_deliberate_breaks():
    released = {line for release in RELEASES for line in (release / "surface.txt").read_text().splitlines()}
    assert released
    assert sorted(released - set(surface())) == sorted(DELIBERATE_BREAKS)


def test_the_surface_holds_only_the_names_that_user_docs_show(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text(
        "Task and trace_id are prose. Call `current.skip(reason)` in `task()`.\n```text\nTask fail\n```\n"
        "```sh\nspanledger report --json\n```\n"
    )
    (tmp_path / "docs/contributing.md").write_text("`Task`, `fail` and `--top`")
    held = documented(surface(), tmp_path)
    assert {
        "python spanledger.instrumentation.task().skip(reason) at 0",
        "command spanledger report --json",
    } <= set(held)
    assert [line for line in held if re.search(r"Task|trace_id|fail|--top|route", line)] == []


def test_the_changelog_names_each_deliberate_break():
    changelog = (FOLDER.parents[1] / "CHANGELOG.md").read_text()
    assert [words for words in DELIBERATE_BREAKS.values() if words not in changelog] == []
