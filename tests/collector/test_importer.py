"""OTLP/JSON files as people have them."""

import gzip
import io
import json

import pytest

from spanledger.collector.importer import Importer
from tests.support.server import spanledger
from tests.support.spans import chat, request

REQUESTS = [request(chat(tokens=(tokens, 0), more={"note": "naïve\u2028text"})) for tokens in (1, 20, 300)]
LINES = [json.dumps(one, ensure_ascii=False) for one in REQUESTS]
JOINED = {"resourceSpans": [resource for one in REQUESTS for resource in one["resourceSpans"]]}

FORMS = {
    "lines": "\n".join(LINES),
    "saved on Windows": "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n",
    "joined with cat": "".join(f"\ufeff{line}\n" for line in LINES),
    "pretty-printed": json.dumps(JOINED, indent=2),
    "without indentation": json.dumps(JOINED, indent=0),
    "through jq": "\n".join(json.dumps(one, indent=2) for one in REQUESTS),
    "an array": json.dumps(REQUESTS, indent="\t"),
    "from Jaeger": json.dumps({"result": JOINED}),
    "among other signals": "\n".join(['{"resourceMetrics":[]}', *LINES, '{"resourceLogs":[]}']),
}


def imported(store, data, **options):
    problems = []
    Importer(store, problems.append, **options).read("f", io.BufferedReader(io.BytesIO(data)))
    return problems


@pytest.mark.parametrize("form", FORMS)
def test_each_form_plain_and_then_again_as_gzip(store, ledger, form):
    assert imported(store, FORMS[form].encode()) == []
    once = ledger.run_usage("r")
    assert sorted(row.total_tokens for row in once.items) == [1, 20, 300]
    assert imported(store, gzip.compress(FORMS[form].encode())) == []
    assert ledger.run_usage("r") == once


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (LINES[1][:90], "Not valid JSON"),
        ('{"resourceSpans":[', "Not valid JSON"),
        ("2026-12-25 INFO started", "Not valid JSON"),
        ('{"data": [{"traceID": "1"}]}', "/api/v3/traces"),
        ("7", "Not an OTLP request"),
        (json.dumps(request(chat(trace_id="xyz"), run=None)), "1 span(s) left out"),
        (json.dumps(request(chat(more={"x": "x" * 5000}))), "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_line_is_named_and_the_others_are_kept(store, ledger, broken, cause):
    (problem,) = imported(store, "\n".join([LINES[0], broken, LINES[2]]).encode(), max_request_bytes=4000)
    assert problem.startswith("f, line 2: ")
    assert cause in problem
    assert ledger.run_summary("r").total_tokens == 301


def test_a_mistake_in_a_pretty_printed_document_is_named_by_its_own_line(store):
    lines = FORMS["pretty-printed"].splitlines()
    lines[11] += " oops"
    (problem,) = imported(store, "\n".join(lines).encode())
    assert problem.startswith("f, line 12: Not valid JSON")


def test_a_truncated_gzip_file_keeps_what_it_holds(store, ledger):
    data = gzip.compress(f"{LINES[0]}\n".encode()) + gzip.compress(f"{LINES[1]}\n".encode())[:40]
    (problem,) = imported(store, data)
    assert problem.startswith("f, after line 1: ")
    assert ledger.run_summary("r").total_tokens == 1


def test_the_command_reads_files_and_standard_input_under_one_run(database, ledger, tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{LINES[0]}\nbroken\n{LINES[1]}\n", encoding="utf-8")
    arguments = ("import", "a.jsonl", "-", "--run", "night/1", "--db", database)
    result = spanledger(*arguments, input=gzip.compress(LINES[2].encode()), text=False, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, b"Imported 3 spans.\n")
    assert result.stderr.startswith(b"a.jsonl, line 2: ")
    assert [(run.run_id, run.total_tokens) for run in ledger.runs().items] == [("night/1", 321)]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(REQUESTS[1], indent=2)[:300] + "\n" + "\n".join(json.dumps(one, indent=2) for one in REQUESTS[::2]),
        '{"result": {"resourceSpans": [\n' + "\n".join(json.dumps({"result": one}) for one in REQUESTS[::2]),
        LINES[1].replace("scopeSpans", "scope_spans") + "\n" + "\n".join(LINES[::2]),
    ],
    ids=["pretty-printed", "from Jaeger", "in snake case"],
)
def test_a_broken_first_document_costs_only_itself(store, ledger, text):
    assert len(imported(store, text.encode())) == 1
    assert ledger.run_summary("r").total_tokens == 301
