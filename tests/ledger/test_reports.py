"""Failures, tools, usage, comparisons and the SQL views, on figures worked out independently."""

import json
import re
from pathlib import Path

import pytest

from spanledger.ledger import BadInput, Ledger, NotFound
from tests.support import corpus
from tests.support.spans import Span, batch_of, chat, task, tool

DAY = 86_400_000
MILLION = (10**6, 0)  # $0.25 on gpt-5-mini


def add_task(send, run, subject, tokens=MILLION, *, start=0, error=None, more=None, call=None, **options):
    own = task(
        subject, start, start + 100, error=error, more={"error.type": error and "ValueError", **(more or {})}, **options
    )
    send(own, chat(own, start + 1, start + 2, tokens, **(call or {}), **options), run=run)
    return own


def test_failures(send, ledger):
    for n in range(7):
        add_task(send, "night", f"src/{n}.py", start=n, error=f"cannot parse src/{n}.py at line {n * 11}")
    add_task(send, "night", "big.py", (2 * 10**6, 0), start=8, error="prompt is too long")
    add_task(send, "night", "fine.py", start=9)
    add_task(send, "clean", "fine.py")
    end = {
        "spanledger.marker": "run_end",
        "spanledger.run.status": "failed",
        "spanledger.run.error_message": "no config",
    }
    send(Span("end", DAY, DAY, end), run="crashed")

    report = ledger.failures(limit=3, offset=6)
    assert [
        (run.run_id, run.status, run.seen_count, run.ok_count, run.failed_count, run.error_message)
        for run in report.runs
    ] == [
        ("crashed", "failed", 0, 0, 0, "no config"),
        ("night", "completed", 9, 1, 8, None),
    ]
    assert [
        (one.diagnostic_code, one.count, one.wasted_tokens, one.wasted_cost_usd, len(one.examples))
        for one in report.reasons
    ] == [
        ("task_failed", 7, 7 * 10**6, 1.75, 5),
        ("context_length_exceeded", 1, 2 * 10**6, 0.5, 1),
    ]
    assert ([row.subject_path for row in report.tasks], report.task_count) == (["src/6.py", "big.py"], 8)
    assert ledger.task(report.reasons[1].examples[0].task_id).subject_path == "big.py"
    assert (ledger.failures("clean").runs, ledger.run_summary("night").wasted_cost_usd) == ([], 2.25)


def test_what_tool_results_cost(send, ledger):
    own = task()
    send(
        own,
        chat(own, 0, 10, (1000, 70), more={"gen_ai.usage.reasoning.output_tokens": 20}),
        tool(own, 11, 21, "read", more={"gen_ai.tool.call.result": "x" * 9000}),
        tool(own, 11, 41, "list", more={"gen_ai.tool.call.result": "x" * 3000}),
        chat(own, 50, 60, (5050, 50)),  # 4,000 new tokens, shared 3 to 1
        tool(own, 61, 91, "read", error="denied"),
        chat(own, 100, 110, (5200, 10), more={"gen_ai.usage.cache_read.input_tokens": 2600}),  # 100 new
    )
    read, listing = ledger.tools("r").items
    assert (read.name, read.call_count, read.error_count, read.avg_latency_ms, read.max_latency_ms) == (
        "read",
        2,
        1,
        20,
        30,
    )
    assert (read.estimated_result_tokens, read.estimated_input_tokens) == (3100, 3000 + 3100)
    assert (listing.estimated_result_tokens, listing.estimated_input_tokens) == (1000, 2000)
    assert listing.estimated_cost_usd == pytest.approx((1000 * 0.25 + 1000 * (0.25 + 0.025) / 2) / 1e6)
    assert ledger.run_summary("r").cache_savings_usd == pytest.approx(2600 * (0.25 - 0.025) / 1e6)


def test_usage_by_each_key_and_over_a_range(send, ledger):
    haiku = {"model": "claude-haiku-4-5", "provider": "anthropic", "more": {"gen_ai.agent.name": "critic"}}
    add_task(send, "a", "x", more={"spanledger.tag.team": "red"})
    add_task(send, "b", "y", start=DAY, call=haiku, resource={"service.name": "review"})
    overnight = task("z", DAY - 50, DAY + 50)
    send(chat(overnight, DAY - 40, DAY - 30, MILLION), chat(overnight, DAY + 10, DAY + 20, MILLION), run="b")

    def costs(name, **options):
        return {group.keys[name]: group.estimated_cost_usd for group in ledger.usage(name, **options).items}

    assert costs("day") == {"2026-12-25": 0.5, "2026-12-26": 1.25}
    assert costs("model") == {"gpt-5-mini": 0.75, "claude-haiku-4-5": 1}
    assert costs("provider", since="2026-12-26") == {"openai": 0.25, "anthropic": 1}
    assert costs("agent", until="2026-12-26") == {"chat_agent": 0.5}
    assert costs("service", run_id="b") == {"shop": 0.5, "review": 1}
    assert costs("tag:team") == {"red": 0.25, None: 1.5}
    report = ledger.usage("model")
    assert [group.complete for group in report.items] == [True, False]
    assert (report.total.estimated_cost_usd, report.total.gaps.open_tasks) == (1.75, 1)
    for wrong in ({"group_by": "colour"}, {"since": "25/12/2026"}, {"since": "2026-12-26", "until": "2026-12-25"}):
        with pytest.raises(BadInput):
            ledger.usage(**wrong)


def test_an_agent_that_only_runs_tools_costs_a_true_zero(send, ledger):
    own = add_task(send, "r", "a.py")
    send(tool(own, more={"gen_ai.agent.name": "event_kernel"}))
    kernel = ledger.usage("agent").items[-1]
    assert kernel.keys == {"agent": "event_kernel"}
    assert (kernel.total_tokens, kernel.estimated_cost_usd, kernel.complete) == (0, 0, True)


def test_compare_and_its_gates(send, ledger):
    for run, subject, millions in [
        ("a", "x", 4),
        ("a", "y", 4),
        ("a", "gone", 2),
        ("b", "x", 3),
        ("b", "y", 4),
        ("b", "y", 4),
    ]:
        add_task(send, run, subject, (millions * 10**6, 0))
    found = ledger.compare("a", "b")
    assert (found.changes[0].a, found.changes[0].b, found.changes[0].change_pct, found.gate) == (2.5, 2.75, 10, None)
    assert [(one.subject, one.cost_change_usd) for one in found.subjects] == [("y", 1), ("x", -0.25)]
    assert "different subjects: 1 only in 'a'" in found.warnings[0]
    limits = [{"max_increase": "10%"}, {"max_increase": 9.99}, {"max_cost": "$2.75"}, {"max_cost": 2.74}]
    assert [ledger.compare("a", "b", **limit).gate.passed for limit in limits] == [True, False, True, False]

    add_task(send, "b", "z", (None, None))
    assert "calls_without_usage: 1" in ledger.compare("a", "b", max_cost=9).gate.reasons[0]
    assert ledger.compare("a", "b", max_cost=9, allow_incomplete=True).gate.passed
    send(task(more={"spanledger.task.status": "skipped"}), run="free")
    assert "cost nothing" in ledger.compare("free", "a", max_increase=50).gate.reasons[0]
    with pytest.raises(NotFound, match="nope"):
        ledger.compare("a", "nope")


def test_compare_sessions_turn_by_turn(send, ledger):
    for session, start, tokens in [("s", 0, 100), ("s", 200, 100), ("t", 0, 100), ("t", 200, 350)]:
        add_task(send, "r", None, (tokens, 0), start=start, more={"gen_ai.conversation.id": session})
    found = ledger.compare("s", "t")
    assert (found.kind, [(one.subject, one.token_change) for one in found.subjects]) == ("sessions", [("turn 2", 250)])
    assert next(change.b for change in found.changes if change.name == "wall_time_ms") == 200


def test_the_documented_queries(send, store):
    own = add_task(send, "a", "x.py", call={"more": {"gen_ai.usage.cache_read.input_tokens": 500_000}})
    send(tool(own), tool(own, error="no"), tool(own, name="read"), run="a")
    add_task(send, "a", "y.py", error="boom")
    add_task(send, "b", "y.py", (None, None))
    queries = re.findall(
        r"```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/reference/api.md").read_text(), re.DOTALL
    )
    store.catch_up()
    with store.database.reading() as connection:
        results = [
            [
                [value if value is None or isinstance(value, str) else float(value) for value in row]
                for row in connection.exec_driver_sql(query)
            ]
            for query in queries
        ]
    assert results == [
        [["a", 2, 2e6, pytest.approx(0.3875), 0], ["b", 1, None, None, 1]],
        [["y.py", 2, 0.25], ["x.py", 1, 0.1375]],
        [[None, pytest.approx(0.25 + 0.1375)]],
        [["search", 2, 1], ["read", 1, 0]],
        [["a", 25], ["b", None]],
        [["failed", "task_failed", 1, 1e6]],
    ]


def test_the_view_has_the_same_steps_as_the_api(store, ledger):
    for request in corpus.one_span_requests("adk-v1-gemini", run_id="r"):
        store.append(batch_of(request))
    (row,) = ledger.run_usage("r").items
    store.catch_up()
    with store.database.reading() as connection:
        steps, created_at = connection.exec_driver_sql("SELECT steps, created_at FROM usage_rows").one()
    assert (json.loads(steps) if isinstance(steps, str) else steps) == row.model_dump()["steps"]
    assert str(created_at)[:19] == f"{row.created_at:%Y-%m-%d %H:%M:%S}"


def test_links_to_jaeger_and_tempo(send, store):
    own = add_task(send, "r", "x")
    jaeger = Ledger(store, trace_viewer="http://localhost:16686/").run_usage("r").items[0]
    tempo = Ledger(store, trace_viewer="https://grafana.example", tempo_datasource="t1").run_usage("r").items[0]
    assert jaeger.trace_url == f"http://localhost:16686/trace/{own.trace_id}"
    assert re.fullmatch(rf"https://grafana.example/explore\?.*t1.*{own.trace_id}.*", tempo.trace_url)
    with pytest.raises(BadInput):
        Ledger(store, trace_viewer="javascript:alert(1)")


def test_a_gate_fails_on_a_run_whose_calls_were_never_seen(send, ledger):
    add_task(send, "before", "a.py")
    send(task("a.py"), run="after")
    gate = ledger.compare("before", "after", max_increase="10%").gate
    assert (gate.passed, "is unknown" in gate.reasons[0]) == (False, True)


def test_usage_shows_an_open_run_wherever_it_has_spend(send, ledger):
    send(Span("start", 0, 0, {"spanledger.marker": "run_start", "spanledger.run.execution_id": "e"}), run="open")
    add_task(send, "open", "a.py", start=DAY)
    add_task(send, "done", "a.py", start=DAY)
    report = ledger.usage(group_by="run", since="2026-12-26")
    assert {group.keys["run"]: group.gaps.open_runs for group in report.items} == {"open": 1, "done": 0}
    assert report.total.gaps.open_runs == 1
