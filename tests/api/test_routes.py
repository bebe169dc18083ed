"""The read routes of a real server."""

import re
from urllib.parse import quote

import pytest

from tests.support.spans import SDK, chat, request, task, tool

RUN = "/api/runs/night"
FILES = "/repo-knowledge/file-summary-runs"


@pytest.fixture(scope="module")
def api(shared_server):
    """Three tasks on gpt-5-mini, at $0.25 a million in and $2 a million out."""
    wordy, slow = task("src/a_b.py", 0, 100, session="s"), task("src/aXb.py", 200, 900, error="boom")
    skipped = task("SRC/100%.py", 1000, 1001, more={"spanledger.task.status": "skipped"})
    step = chat(wordy, 10, 30, (400_000, 450_000))
    calls = [step, chat(step, 11, 29, (400_000, 450_000), scope=SDK), tool(step), chat(slow, 210, 220, (2_000_000, 0))]
    shared_server.send(request(wordy, slow, skipped, *calls, run="night"))
    shared_server.send(request(chat(None, 5000, 5001, (None, None)), run="unknown"))
    return shared_server


def subjects(api, **query):
    return [row["subject_path"] for row in api.get(f"{RUN}/usage", **query)["items"]]


def test_a_summary(api):
    assert (
        api.get(f"{RUN}/usage/summary").items()
        >= {
            "total_tokens": 2_850_000,
            "estimated_cost_usd": 1.5,
            "llm_step_count": 2,
            "tool_call_count": 1,
            "task_count": 3,
            "failed_count": 1,
            "skipped_count": 1,
            "avg_duration_ms": 267,
            "wasted_cost_usd": 0.5,
            "started_at": "2026-12-25T00:00:00Z",
            "complete": True,
        }.items()
    )


def test_rows_are_paged_filtered_and_sorted(api):
    assert subjects(api, limit=1, offset=1) == ["src/aXb.py"]
    assert subjects(api, status="skipped") == ["SRC/100%.py"]
    assert [subjects(api, subject_path_prefix=prefix) for prefix in ("src/a_", "SRC", "%")] == [
        ["src/a_b.py"],
        ["SRC/100%.py"],
        [],
    ]
    firsts = [subjects(api, sort=key)[0] for key in ("estimated_cost_usd", "total_tokens", "duration_ms")]
    assert firsts == ["src/a_b.py", "src/aXb.py", "src/aXb.py"]
    assert ["steps" in api.get(f"{RUN}/usage", steps=wanted)["items"][0] for wanted in (True, False)] == [True, False]


def test_a_task_names_the_spans_and_rates_behind_each_call(api):
    task_id = api.get(f"{RUN}/usage")["items"][0]["task_id"]
    model, search = api.get(f"/api/tasks/{task_id}")["calls"]
    assert {span["scope"] for span in model["spans"]} == {"app", SDK}
    assert (model["price"]["model"], model["price"]["rates"]["output_mtok"]) == ("gpt-5-mini", 2)
    assert (search["tool_name"], search["total_tokens"], search["price"]) == ("search", 0, None)


def test_each_question_has_a_route(api):
    assert [run["run_id"] for run in api.get("/api/runs", limit=2)["items"]] == ["unknown", "night"]
    assert api.get("/api/failures")["reasons"] == api.get(f"{RUN}/failures")["reasons"]
    assert api.get("/api/failures")["reasons"][0]["message"] == "boom"
    assert api.get(f"{RUN}/tools")["items"][0]["call_count"] == 1
    assert api.get("/api/usage", group_by="model", run_id="night")["total"]["estimated_cost_usd"] == 1.5
    assert api.get("/api/compare", a="night", b="night", max_cost="1.49")["gate"]["passed"] is False
    assert api.get("/api/sessions/s/usage")["session"]["wall_time_ms"] == 100


def test_the_file_summary_routes_rename_and_give_zero_for_unknown(api):
    summary, (row,) = api.get(f"{FILES}/night/usage/summary"), api.get(f"{FILES}/unknown/usage")["items"]
    assert (summary["file_summary_run_id"], summary["file_count"]) == ("night", 3)
    assert summary["avg_tokens_per_file"] == pytest.approx(2_850_000 / 3)
    assert not summary.keys() & {"run_id", "task_count", "avg_tokens_per_task"}
    assert (row["file_summary_run_id"], row["total_tokens"], row["complete"]) == ("unknown", 0, False)
    assert "steps" not in api.get(f"{FILES}/night/usage", steps=False)["items"][0]
    assert api.get("/api/runs/unknown/usage/summary")["total_tokens"] is None


@pytest.mark.parametrize("name", ["a/b c", "夜/usage", "x/usage/summary", "50%2F?#", "two\nlines", "'; --", "é" * 900])
def test_ids_are_users_text(api, name):
    own = task(start=-100, end=-1, session=name)
    api.send(request(own, chat(own, -50, -40), run=name))
    address = quote(name, safe="")
    assert api.get(f"/api/runs/{address}/usage/summary")["total_tokens"] == 110
    assert api.get(f"{FILES}/{address}/usage")["items"][0]["total_tokens"] == 110
    assert api.get(f"/api/sessions/{address}/usage")["session"]["total_tokens"] == 110


@pytest.mark.parametrize(
    ("address", "status", "cause"),
    [
        ("/api/runs/nope/usage/summary", 404, "nope"),
        ("/api/runs/no%00pe/tools", 404, "pe"),
        ("/api/runs/nope/failures", 404, "nope"),
        (f"{FILES}/nope/usage", 404, "nope"),
        ("/api/tasks/nope", 404, "nope"),
        ("/api/sessions/nope/usage", 404, "nope"),
        ("/api/compare?a=night&b=nope", 404, "nope"),
        (f"{RUN}/usage?limit=501", 422, "limit"),
        (f"{RUN}/usage?offset=99999999999999999999", 422, "offset"),
        (f"{RUN}/usage?sort=name", 422, "sort"),
        (f"{RUN}/usage?status=fine", 422, "status"),
        ("/api/usage?since=lately", 422, "since"),
        ("/api/usage?group_by=colour", 422, "colour"),
        ("/api/usage?group_by=tag.team", 422, "tag:NAME"),
        ("/api/usage?group_by=day,model", 422, "each one separately"),
        ("/api/usage?group_by=tag:team,model", 422, "each one separately"),
        ("/page/main.js", 404, "Not Found"),
        ("/api/compare?a=night", 422, "b"),
        ("/api/compare?a=night&b=night&max_missing=101", 422, "at most 100%"),
        ("/api/compare?a=night&b=night&max_increase=nan", 422, "percentage"),
    ],
)
def test_bad_requests_get_one_clear_message(api, address, status, cause):
    response = api.http.get(address)
    assert (response.status_code, cause in response.json()["detail"]) == (status, True)


@pytest.mark.parametrize("query", ["usage?group_by=tag:%00", "runs/night/usage?subject_path_prefix=%00%ED%A0%80"])
def test_unstorable_text_in_a_filter_is_only_text(api, query):
    assert api.http.get(f"/api/{query}").status_code == 200


def test_every_route_has_a_typed_response(api):
    paths = api.get("/openapi.json")["paths"]
    schemas = [
        one["responses"]["200"]["content"] for path in paths.keys() - {"/metrics"} for one in paths[path].values()
    ]
    assert len(schemas) >= 17
    assert all("$ref" in schema["application/json"]["schema"] for schema in schemas)


def test_health_and_counters(server):
    server.send(request(chat(tokens=(-1, 5)), chat(), chat(span_id="")))
    assert server.get("/health") == {"status": "ok"}
    server.get("/api/runs")
    assert dict(re.findall(r"^spanledger_(?!spend)(\w+) (\d+)", server.http.get("/metrics").text, re.MULTILINE)) == {
        "attempted_total": "3",
        "persisted_total": "2",
        "skipped_no_identity_total": "1",
        "anomalous_value_total": "1",
        "failed_total": "0",
        "dropped_total": "0",
        "backlog": "0",
        "database_up": "1",
        "unsettled_traces": "0",
    }
