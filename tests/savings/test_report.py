"""The savings report, from hand-made reviews. The dollars are worked out from the price lists.

gpt-5-mini costs $0.25 a million tokens of input, $0.025 cached and $2 of output. Claude Sonnet 4.5 costs $3, $0.30 and
$15, and $3.75 or $6 to write for five minutes or an hour.
"""

import shlex

import pytest

from spanledger.ledger import BadInput
from tests.support.reviewed import CLAUDE, changed, refused, reviewed
from tests.support.spans import agent, chat, task, tool

approx = pytest.approx

CALL_USD = (10_000 * 0.25 + 100 * 2) / 1e6
SAVED_USD = 8_000 * (0.25 - 0.025) / 1e6
DAY_MS = 86_400_000


def faulty(subject="a.py", start=0, calls=2, more=None, **options):
    root = task(subject, start, start + 1000, more=more, **options)
    return [root, *(reviewed(root, start + 10 * n, review=changed(8_000)) for n in range(1, calls + 1))]


def claude_calls(count, choices, **usage):
    root = task()
    return [root, *(reviewed(root, 10 * n, review={"choices": choices}, **usage, **CLAUDE) for n in range(count))]


def test_a_finding_says_where_what_to_do_and_which_tasks(send, ledger):
    root = task("b.py")
    writer = agent(root, name="writer")
    send(*faulty(), root, writer, reviewed(writer, review=changed(1_000, cause="history_changed", message=2)))
    report = ledger.savings()
    first, second = report.findings
    assert (report.cost_usd, report.examined_cost_usd) == approx((3 * CALL_USD, 3 * CALL_USD))
    assert (first.saving_usd, second.saving_usd, report.saving_usd) == approx(
        (2 * SAVED_USD, SAVED_USD / 8, 2.125 * SAVED_USD)
    )
    assert (first.cause, first.calls, first.model, first.part, first.character, first.looks_like) == (
        ("system_changed", 2, "gpt-5-mini", "system", 11, "time")
    )
    assert (second.agent, second.part, second.message) == ("writer", "messages", 2)
    assert "Take the time out of the system text" in first.advice
    assert [one.subject_path for one in first.examples] == ["a.py"]
    assert [one.subject_path for one in ledger.tasks(finding=second.finding_id).items] == ["b.py"]
    assert ledger.run_summary("r").largest_finding == first


@pytest.mark.parametrize("answer_tokens", [10, 900])
def test_a_needless_step_costs_one_input_and_the_output_that_asked_for_it(send, ledger, answer_tokens):
    repeat = {"cause": "repeated_tool_call", "is_needless": True, "tool": "look", "asking_output": 300}
    root = task()
    send(root, reviewed(root, 10, (1_000, 300)), reviewed(root, 20, (2_000, answer_tokens), review={"repeat": repeat}))
    assert ledger.savings().saving_usd == approx((2_000 * 0.25 + 300 * 2) / 1e6)


@pytest.mark.parametrize(
    ("asked", "calls"),
    [
        ({}, 7),
        ({"run_id": "one"}, 1),
        ({"where": "run=two"}, 6),
        ({"where": "tag:customer=acme"}, 3),
        ({"where": ["tag:customer!=acme", "model=gpt-5-mini"]}, 4),
        ({"where": "agent=chat_agent", "since": "2026-12-26"}, 6),
        ({"since": "2026-12-25T12:00", "until": "2026-12-27T12:00"}, 6),
        ({"until": "2026-12-27T00:01"}, 3),
        ({"run_id": "two", "since": "2026-12-27"}, 4),
        ({"where": "day=2026-12-26"}, 2),
        ({"where": "model=gpt-5"}, 0),
    ],
)
def test_every_way_to_select_gives_the_saving_of_its_own_calls(send, ledger, asked, calls):
    acme = {"spanledger.tag.customer": "acme"}
    send(*faulty(calls=1, more=acme), run="one")
    send(*faulty(start=DAY_MS, more=acme), *faulty(start=2 * DAY_MS + 3_600_000, calls=4), run="two")
    report = ledger.savings(**asked)
    assert (report.saving_usd, report.examined_cost_usd) == approx((calls * SAVED_USD, calls * CALL_USD))
    assert (report.cost_usd or 0, sum(one.calls for one in report.findings)) == approx((calls * CALL_USD, calls))


def test_a_saving_is_never_more_than_what_was_billed_as_uncached(send, ledger):
    send(root := task(), reviewed(root, read=9_000, review=changed(8_000)))
    assert ledger.savings().saving_usd == approx(1_000 * 0.225 / 1e6)


def test_a_needless_call_owns_its_whole_cost_and_its_miss_is_not_added(send, ledger):
    repeat = {"repeat": {"cause": "repeated_request", "is_needless": True}}
    send(root := task(), reviewed(root, 10), reviewed(root, 20, review=changed(8_000) | repeat))
    assert [(one.cause, one.saving_usd) for one in ledger.savings().findings] == [
        ("repeated_request", approx(CALL_USD))
    ]


def test_a_change_saves_the_write_too(send, ledger):
    send(root := task(), reviewed(root, written=10_000, review=changed(8_000), **CLAUDE))
    assert ledger.savings().saving_usd == approx(8_000 * (3.75 - 0.3) / 1e6)


def test_of_several_plans_only_the_best_is_a_finding(send, ledger):
    send(*claude_calls(3, {"markers": "none", "shared": 8_000, "reusable": 8_000, "reusable_longer": 8_000}))
    (finding,) = ledger.savings().findings
    assert (finding.cause, finding.saving_usd) == ("cache_not_requested", approx(3 * 8_000 * 2.7 / 1e6))
    assert "and none after it" in finding.advice


def test_a_longer_lifetime_is_charged_for_the_calls_that_gain_nothing(send, ledger):
    first = {"markers": "start", "shared": 8_000, "reusable_longer": 0}
    send(*claude_calls(1, first, written=8_000), *claude_calls(2, first | {"reusable_longer": 8_000}, written=8_000))
    (finding,) = ledger.savings().findings
    assert (finding.cause, finding.calls) == ("cache_expired", 2)
    assert finding.saving_usd == approx(8_000 * (2 * (3.75 - 0.3) - (6 - 3.75)) / 1e6)
    assert 'ttl to "1h"' in finding.advice


@pytest.mark.parametrize(("calls", "is_parallel", "saving_usd"), [(3, False, 0.018), (2, False, 0), (20, True, 0)])
def test_first_requests_are_no_unread_writes(send, ledger, calls, is_parallel, saving_usd):
    send(*claude_calls(calls, {"markers": "start", "shared": 8_000, "is_parallel": is_parallel}, written=8_000))
    assert ledger.savings().saving_usd == approx(saving_usd)


@pytest.mark.parametrize(("calls", "found"), [(3, 0), (4, 1)])
def test_a_few_versions_of_a_prompt_are_no_fault(send, ledger, calls, found):
    root, review = task(), changed(8_000, looks_like=None, may_be_meant=True)
    send(root, *(reviewed(root, 10 * n, review=review) for n in range(calls)))
    assert len(ledger.savings().findings) == found


def test_a_saving_follows_the_ledgers_own_prices(send, ledger, cli):
    send(*faulty())
    cli("prices", "set", "gpt-5-mini", "--input", "1", "--cache-read", "0.5", "--output", "1")
    cli("rebuild")
    assert ledger.savings().saving_usd == approx(2 * 8_000 * 0.5 / 1e6)


@pytest.mark.parametrize("review", ['{"change": {"cause": "my secret"}}', '{"change": {"cau', "[]", '{"change": 1}'])
def test_a_review_that_cannot_be_read_leaves_its_call_counted_and_unexamined(send, ledger, review):
    send(root := task(), reviewed(root, more={"spanledger.meter.review": review}))
    report = ledger.savings()
    assert (report.cost_usd, report.examined_cost_usd, report.findings) == (approx(CALL_USD), 0, [])


def test_it_says_how_much_could_be_examined(send, ledger):
    assert ledger.savings().verdict == "Nothing was spent."
    send(chat(tokens=(30_000, 300)))
    assert ledger.savings().verdict.startswith("None of $0.008100 could be examined")
    send(root := task(), reviewed(root), run="read")
    assert ledger.savings().verdict.startswith(
        "There is nothing to save in the examined part of $0.0108. $0.002700, or 25.0%, could be examined."
    )
    assert ledger.savings("read").verdict == "There is nothing to save in $0.002700. All of it was examined."


def test_tools_and_failures_stand_beside_the_saving(send, ledger, cli):
    root, lost = task(), task("lost.py", error="It gave up.")
    timeout = {"spanledger.meter.outcome": "cut_off", "error.type": "ReadTimeout"}
    estimate = {"spanledger.meter.estimate": '{"input": 4000, "output": 0}'}
    send(
        *(root, reviewed(root, 10, (1_000, 100)), tool(root, 20, 30), reviewed(root, 40, (5_100, 100))),
        *(refused(root, 50 + n) for n in range(3)),
        refused(root, 60, 500),
        chat(root, 70, 75, (None, None), scope="spanledger.meter", more=timeout | estimate, error=""),
        *(lost, reviewed(lost)),
    )
    for report in (ledger.savings(), ledger.savings("r")):
        assert (report.saving_usd, report.failed_call_count) == (0, 5)
        assert [(one.name, one.cost_usd) for one in report.tools] == [("search", approx(0.001))]
        assert [(one.reason, one.count, one.cost_usd, one.missing_cost_usd) for one in report.failed_calls] == [
            ("HTTP 429", 3, 0, 0),
            ("HTTP 500", 1, 0, 0),
            ("ReadTimeout", 1, 0, approx(0.001)),
        ]
        assert (report.failed_tasks.count, report.failed_tasks.cost_usd) == (1, approx(CALL_USD))
    assert "5 more failed (3 with HTTP 429, 1 with HTTP 500, 1 with ReadTimeout)" in cli("report").out
    assert "Failed calls: HTTP 429" in cli("savings").out


def test_tools_are_scaled_up_from_a_sample_of_a_large_selection(send, ledger, monkeypatch):
    monkeypatch.setattr("spanledger.ledger.reports.savings.CALLS_READ_FOR_TOOLS", 20)
    for root in (task() for _ in range(40)):
        send(root, reviewed(root, 10, (1_000, 100)), tool(root, 20, 30), reviewed(root, 40, (5_100, 100)))
    report = ledger.savings()
    assert [(one.call_count, one.cost_usd) for one in report.tools] == [(40, approx(0.04))]
    assert 15 < report.tools_sample_pct < 35


@pytest.mark.parametrize(
    ("asked", "cost_usd"),
    [
        ({"as_model": "gpt-5"}, (306_000 * 1.25 + 4_000 * 0.125 + 200 * 10) / 1e6),
        ({"as_tier": "Batch "}, (306_000 * 0.25 + 4_000 * 0.025 + 200 * 2) / 2e6),
        ({"as_model": "gpt-5", "as_tier": "flex"}, (306_000 * 1.25 + 4_000 * 0.125 + 200 * 10) / 2e6),
        # Only the long call is above the 200,000 tokens at which this model's rates rise.
        ({"as_model": "gemini-2.5-pro"}, (6_000 * 1.25 + 4_000 * 0.125 + 100 * 10 + 300_000 * 2.5 + 100 * 15) / 1e6),
    ],
)
def test_what_if_prices_each_call_again_and_changes_nothing(send, ledger, asked, cost_usd):
    before_reroute = -60 * DAY_MS
    root = task(start=before_reroute)
    send(root, reviewed(root, before_reroute, read=4_000), chat(root, before_reroute + 9, tokens=(300_000, 100)))
    before = ledger.run_summary("r")
    report = ledger.savings(**asked)
    (alternative,) = report.alternatives
    assert (alternative.cost_usd, alternative.calls, report.saving_usd) == (approx(cost_usd), 2, 0)
    assert "Quality and token counts may differ" in report.caution
    assert ledger.run_summary("r") == before


def test_what_if_says_where_the_other_models_cache_has_other_terms(send, ledger):
    send(reviewed(task(), tokens=(3_000, 100), read=2_048))
    haiku, nano = ledger.savings(as_model=["claude-haiku-4-5", "gpt-5-nano"]).alternatives
    assert "charges extra for the writes" in " ".join(haiku.assumptions)
    assert "nothing below 4,096 tokens" in " ".join(haiku.assumptions)
    assert nano.assumptions == []


def test_what_if_keeps_embeddings_and_says_what_it_assumes(send, ledger):
    embedding = chat(
        tokens=(1_000_000, None), model="text-embedding-3-small", more={"gen_ai.operation.name": "embeddings"}
    )
    send(embedding, chat(tokens=(10_000, 100)), chat(tokens=(10_000, 100), model="in-house-7b"))
    (haiku,) = ledger.savings(as_model="claude-haiku-4-5", as_tier="flex").alternatives
    assert (haiku.cost_usd, haiku.calls, haiku.unchanged_calls, haiku.change_pct) == (approx(0.02 + 0.021), 2, 1, None)
    assert "the standard rate for the tier flex" in haiku.assumptions[0]
    assert ledger.savings(as_tier="batch").alternatives[0].unpriced_calls == 1


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"as_model": "no-such-model"}, "no price for 'no-such-model'"),
        ({"as_model": "whisper-1"}, "not priced by the token"),
        ({"as_model": "tts-1"}, "not priced by the token"),
        ({"as_model": " "}, "needs the name of a model"),
        ({"as_model": 5}, "Models are a string"),
        ({"as_tier": "cheap"}, "standard, batch, flex, priority"),
        ({"max_waste": "ten"}, "--max-waste must be a percentage"),
    ],
)
def test_a_bad_parameter_is_named(ledger, asked, cause):
    with pytest.raises(BadInput, match=cause):
        ledger.savings(**asked)


def test_the_gate_judges_what_was_examined(send, cli):
    assert cli("savings", "--max-waste", "10%").status == 0
    send(chat(tokens=(10_000_000, 100)), run="unread")
    send(*faulty())
    # The saving is two thirds of its own run, and next to nothing of all the spend.
    assert [cli("savings", "--max-waste", limit).status for limit in ("10%", "66", "67%")] == [1, 1, 0]
    unread = cli("savings", "unread", "--max-waste", "10%", "--json")
    assert (unread.status, unread.json["gate"]["passed"], "could be examined" in unread.err) == (1, False, True)
    assert cli("savings", "--where", "agent=misspelt", "--max-waste", "10%").status == 1


def test_the_terminal_leads_from_a_run_to_its_finding_its_tasks_and_its_steps(send, cli):
    send(*faulty("wanted.py", more={"spanledger.tag.customer": "it's"}), *faulty("other.py"))
    assert cli("report").out.split("The largest saving: ")[1].startswith("system_changed, $0.007200 (66.7%)")
    listed = cli("savings", "--where", "tag:customer=it's").out
    found = cli(*shlex.split(listed.split("All its tasks: spanledger ")[1].splitlines()[0])).out
    assert ("wanted.py" in found, "other.py" in found) == (True, False)
    task_id = found.splitlines()[-1].split()[0]
    assert "! Steps 1, 2: A time changes in the system text (character 11)" in cli("task", task_id).out
    assert cli("task", task_id, "--json").json["calls"][0]["findings"][0]["missed_tokens"] == 8_000
    assert "is no finding's id" in cli("find", "--finding", "system_changed").err


def test_erasing_keeps_findings_and_pruning_removes_them(send, ledger, cli):
    send(*faulty(more={"user.id": "ann"}))
    assert cli("erase", "--where", "user=ann", "--yes").status == 0
    (finding,) = ledger.savings().findings
    assert (finding.saving_usd, finding.examples[0].subject_path != "a.py") == (approx(2 * SAVED_USD), True)
    assert cli("prune", "r", "--yes").status == 0
    assert (ledger.savings().findings, ledger.savings().examined_cost_usd) == ([], 0)


def test_a_long_task_that_arrives_in_parts_has_each_saving_once(send, ledger):
    root = task(end=2_000_000)
    for first in range(0, 1_500, 500):
        send(*(reviewed(root, 1_000 * n, review=changed(8_000)) for n in range(first, first + 500)))
        assert ledger.savings().saving_usd == approx((first + 500) * SAVED_USD)
    send(root)
    assert ledger.savings("r").findings[0].calls == 1_500
