"""Tags and the user, from runs, sessions and tasks."""

import pytest

from spanledger.instrumentation import model_call, run, session, task
from spanledger.ledger import BadInput


def spend():
    with model_call("gpt-5-mini", provider="openai") as call:
        call.usage(input_tokens=100, output_tokens=10)


def rows(tracing):
    assert tracing.flush()
    return tracing.ledger.run_usage("r").items


def numbered(prefix, count):
    return {f"{prefix}{number}": str(number) for number in range(count)}


def test_inner_tags_win_and_all_reach_the_rows(tracing):
    with run("r", tags={"env": "prod", "team": "run", "plan": "run"}):
        with session("s", tags={"team": "session", "plan": "session"}):
            with task(tags={"team": "task", "step": 1, "plan": None}):
                spend()
                with task():
                    spend()
            with session("ignored", tags={"plan": "inner"}), task():
                spend()
        spend()
    assert [(row.session_id, row.tags) for row in rows(tracing)] == [
        *[("s", {"env": "prod", "team": "task", "plan": "session", "step": "1"})] * 2,
        ("s", {"env": "prod", "team": "session", "plan": "inner"}),
        (None, {"env": "prod", "team": "run", "plan": "run"}),
    ]


def test_a_session_inside_a_task_adds_tags_and_changes_none(tracing):
    with run("r"), task(tags={"team": "task"}), session("s", tags={"team": "session", "plan": "free"}):
        spend()
    assert rows(tracing)[0].tags == {"team": "task", "plan": "free"}


def test_calls_belong_to_the_innermost_block_inside_a_task(tracing):
    with run("r", tags={"team": "run"}), task(tags={"team": "task", "plan": "task"}, user="ada"):
        spend()
        with session("s", tags={"team": "session", "plan": "session"}, user="bo"):
            spend()
            spend()
        spend()
    assert rows(tracing)[0].tags == {"team": "task", "plan": "task"}
    groups = tracing.ledger.usage(["tag:team", "tag:plan", "user"]).items
    assert {tuple(one.keys.values()): one.llm_step_count for one in groups} == {
        ("task", "task", "ada"): 2,
        ("session", "session", "bo"): 2,
    }


def test_the_innermost_user_is_on_every_span(tracing, exported):
    with session("s", user="ada"):
        with task():
            spend()
        with task(user=0), task():
            spend()
    with task():
        spend()
    users = [span.attributes.get("user.id") for span in exported.get_finished_spans()]
    assert users == ["ada", "ada", "0", "0", "0", None, None]


def test_the_limit_counts_the_tags_of_all_blocks_together(tracing, exported):
    with run("r", tags=numbered("run", 16)), session("s", tags=numbered("session", 16)):
        with task(tags={"run0": "again"}):
            spend()
        for block in (task(tags={"one": "more"}), session("t", tags={"one": "more"}), run("q", tags={"one": "more"})):
            with pytest.raises(BadInput, match="32 tags between them, but have 33"), block:
                pass
    (row,) = rows(tracing)
    assert (len(row.tags), row.total_tokens, tracing.ledger.run_summary("r").complete) == (32, 110, True)
    assert not any(span.dropped_attributes for span in exported.get_finished_spans())


def test_nested_tasks_each_keep_their_full_allowance(tracing):
    with run("r"), task(tags=numbered("a", 32)), task(tags=numbered("b", 32)), task(tags=numbered("c", 32)):
        spend()
    assert [(len(row.tags), row.total_tokens) for row in rows(tracing)][-1] == (96, 110)


@pytest.mark.parametrize("block", [run, session, task])
@pytest.mark.parametrize(("tags", "cause"), [(["prod"], "names and values"), (numbered("a", 33), "32 tags at most")])
def test_bad_tags_are_named(block, tags, cause):
    with pytest.raises(BadInput, match=cause):
        block("id", tags=tags)
