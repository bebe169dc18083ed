"""Files as people have them: laid out in any way, broken, mended and imported again."""

import gzip
import io
import json
import zipfile

import pytest

from spanledger.collector.files.broken_parts import STRETCHES_NAMED
from spanledger.ledger.store import PruneSelection
from tests.support import formats
from tests.support.formats import imported
from tests.support.otlp import as_protobuf
from tests.support.server import spanledger
from tests.support.spans import agent, chat, request, task
from tests.support.terminal import run_command

REQUESTS = [request(chat(tokens=(tokens, 0), more={"note": 'naïve\u2028"{text'})) for tokens in (1, 20, 300)]
LINES = [json.dumps(one, ensure_ascii=False) for one in REQUESTS]
PRETTY = [json.dumps(one, indent=2) for one in REQUESTS]
CONSOLE = list(map(formats.console, REQUESTS))
JOINED = formats.joined(REQUESTS)
CHATTER = """Starting up
[INFO] 3 files {'a': 1}
{"level": "info", "trace_id": "ab", "span_id": "cd"}
{"answer": "cut short by the prog
function main() {
    return [
        1,
    ];
}
{
    "body": "a log record",
    "attributes": {},
    "trace_id": "0x00000000000000000000000000000001",
    "span_id": "0x0000000000000001"
}
{"resource_metrics": [{"resource": {}}]}
"""

FORMS = {
    "lines": "\n".join(LINES),
    "saved on Windows": "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n",
    "redirected by PowerShell": "\r\n".join(LINES).encode("utf-16"),
    "joined with cat": "".join(f"\ufeff{line}\n" for line in LINES),
    "joined without line breaks": "".join([LINES[0], PRETTY[1], PRETTY[2]]),
    "pretty-printed": json.dumps(JOINED, indent=2),
    "without indentation": json.dumps(JOINED, indent=0),
    "laid out by hand": '{ "resourceSpans": [\n' + ",\n".join(map(json.dumps, JOINED["resourceSpans"])) + " ] }",
    "through jq": "\n".join(PRETTY),
    "an array": json.dumps(REQUESTS, indent="\t"),
    "an array on one line": json.dumps(REQUESTS),
    "from Jaeger's API v3": json.dumps({"result": JOINED}),
    "among other signals": "\n".join(['{"resourceMetrics":[]}', *LINES, '{"resource_logs":[]}', "{}"]),
    "after a logger's prefix": "".join(f"INFO:export:{line}\n" for line in LINES),
    "console among other output": CHATTER.join(["", *CONSOLE, ""]),
    "console after streamed text": "".join(f"The answer is {span}" for span in CONSOLE),
    "console from docker logs": "".join(
        f"app-1  | 12:00:{n % 60:02} {line}\n" for n, line in enumerate(CHATTER.join(CONSOLE).split("\n"))
    ),
}


def figures(ledger, run_id="r"):
    summary = ledger.run_summary(run_id)
    return summary.total_tokens, summary.gaps.dropped_spans, summary.complete


def runs(ledger):
    return {run.run_id: (run.total_tokens, run.gaps.dropped_spans) for run in ledger.runs().items}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_plain_and_then_again_as_gzip(store, ledger, form):
    data = FORMS[form] if isinstance(FORMS[form], bytes) else FORMS[form].encode()
    assert imported(store, data) == []
    once = ledger.run_usage("r")
    assert sorted(row.total_tokens for row in once.items) == [1, 20, 300]
    assert imported(store, gzip.compress(data)) == []
    assert ledger.run_usage("r") == once
    assert figures(ledger) == (321, 0, True)


def test_an_array_of_requests_can_be_longer_than_the_limit(store, ledger):
    assert imported(store, FORMS["an array"], max_request_bytes=len(FORMS["an array"]) // 2) == []
    assert figures(ledger) == (321, 0, True)


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (LINES[1][:90], "Not valid JSON"),
        (LINES[1][90:], "Not valid JSON"),
        ('{"resourceSpans":[', "Not valid JSON"),
        ("2026-12-25 INFO started", "Not valid JSON"),
        ('{"data": [{"traceID": "1"}]}', "Not a whole Jaeger trace"),
        ('{"level": "info"}', "the keys 'level'"),
        ("7", "not an object"),
        ('{"a":' * 500 + "[" * 1000, "nested"),
        (json.dumps(request(chat(trace_id="xyz"), run=None)), "1 span(s) left out"),
        (json.dumps(request(chat(span_id="xyz"))), "1 span(s) left out"),
        (json.dumps(request(chat(more={"x": "x" * 5000}))), "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_line_is_named_and_leaves_one_gap_however_often_it_is_imported(store, ledger, broken, cause):
    for _ in range(2):
        (problem,) = imported(store, "\n".join([LINES[0], broken, LINES[2]]), max_request_bytes=4000)
        assert problem.startswith("f, line 2: ")
        assert cause in problem
        assert figures(ledger) == (301, 1, False)


@pytest.mark.parametrize(
    "text",
    [
        "\n".join([PRETTY[1][:300], *PRETTY[::2]]),
        "\n".join([PRETTY[1][: PRETTY[1].index("[") + 1], *PRETTY[::2]]),
        "\n".join([PRETTY[1][300:], *PRETTY[::2]]),
        "\n".join([PRETTY[1].replace("{\n          ", "", 1), *PRETTY[::2]]),
        "\n".join([PRETTY[1][:200], *LINES[::2]]),
        '{"result": {"resourceSpans": [\n' + "\n".join(json.dumps({"result": one}) for one in REQUESTS[::2]),
        f"[{LINES[0]},\n{LINES[2]},\n",
        CHATTER.join([CONSOLE[0], CONSOLE[1][:400] + "\n", CONSOLE[2]]),
        CHATTER.join([CONSOLE[1][400:], *CONSOLE[::2]]),
        "".join([*CONSOLE[::2], CONSOLE[1][:12]]),
    ],
    ids=["cut", "cut at a list", "no head", "no brace", "then lines", "v3", "array", "console", "tail", "killed"],
)
def test_a_broken_document_costs_only_itself(store, ledger, text):
    assert len(imported(store, text)) == 1
    assert figures(ledger) == (301, 1, False)


def test_a_mistake_in_a_pretty_printed_document_is_named_by_its_own_line(store):
    lines = FORMS["pretty-printed"].splitlines()
    lines[11] += " oops"
    (problem,) = imported(store, "\n".join(lines))
    assert problem.startswith("f, line 12: Not valid JSON")


def test_a_truncated_gzip_file_keeps_what_it_holds(store, ledger):
    data = gzip.compress(f"{LINES[0]}\n".encode()) + gzip.compress(f"{LINES[1]}\n".encode())[:40]
    (problem,) = imported(store, data)
    assert problem.startswith("f, line 2: The file cannot be read from here on")
    assert figures(ledger) == (1, 1, False)


def test_many_broken_lines_get_a_short_summary(store, ledger):
    problems = imported(store, f"{LINES[0]}\n{LINES[1][:90]}\n{LINES[2][:90]}\n" * 200)
    assert len(problems) == STRETCHES_NAMED + 1
    assert problems[0].endswith("Nothing could be read up to line 3.")
    assert problems[-1] == "f: 195 more broken parts, up to line 600."
    assert figures(ledger) == (1, 400, False)


def zipped(text):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("spans.jsonl", text)
    return data.getvalue()


ZIPKIN = {"traceId": "1", "id": "2", "name": "chat", "localEndpoint": {"serviceName": "shop"}}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("trace,span,tokens\n" + "a,b,1\n" * 400, "It holds no JSON"),
        ("<html>\n<style>\nbody {\n margin: 0\n}\n</style>\n</html>", "It holds no JSON"),
        (as_protobuf(JOINED), "format: json"),
        (zipped(FORMS["lines"]), "Unpack it"),
        (json.dumps([ZIPKIN] * 400, indent=2), "the keys 'traceId', 'id'"),
        ('{"role": "user"}\n' * 400, "the keys 'role'"),
        ('{"data":null,"total":0,"errors":[{"code":404,"msg":"trace not found"}]}', "trace not found"),
        ('{"error":{"httpCode":404,"message":"No traces found"}}', "No traces found"),
        ('{"traces":[{"traceID":"2f3e","rootServiceName":"shop"}]}', "search results"),
        (FORMS["pretty-printed"][:-500], "Not valid JSON"),
        (f"{LINES[0][:90]}\n" * 400, "up to line 400"),
        (json.dumps(request(chat(trace_id="xyz"), run=None)) * 400, "a span needs a trace id"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_file_that_cannot_be_read_gets_one_message(store, database, tmp_path, capfd, monkeypatch, data, cause):
    (tmp_path / "f").write_bytes(data if isinstance(data, bytes) else data.encode())
    outcome = run_command(capfd, monkeypatch, "import", tmp_path / "f", "--db", database)
    (message,) = outcome.err.splitlines()
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in message


@pytest.mark.databases("sqlite", "postgresql")
def test_the_gap_is_on_each_run_that_the_file_filled_and_on_no_other(store, ledger, send):
    send(chat(), run="other")
    own, turn = task(run="declared"), agent(more={"gen_ai.conversation.id": "session"})
    spans = request(chat(own), own, chat(turn), turn, bare := chat(), run=None)
    imported(store, f"{json.dumps(spans)}\n{LINES[1][:90]}")
    assert runs(ledger) == {"other": (110, 0), "declared": (110, 1), "session": (110, 1), bare.trace_id: (110, 1)}


@pytest.mark.parametrize("broken", [0, 1, 2])
@pytest.mark.parametrize("run_id", [None, "r"])
@pytest.mark.databases("sqlite", "postgresql")
def test_the_mended_file_ends_the_gap_and_deleting_the_line_does_not(store, ledger, broken, run_id):
    others = [line for line in LINES if line != LINES[broken]]
    imported(store, "\n".join(line if line in others else line[:90] for line in LINES), run_id=run_id)
    assert imported(store, "\n".join(others), run_id=run_id) == []
    assert imported(store, json.dumps(request(*(chat(tokens=(999, 1)) for _ in range(4)))), run_id=run_id) == []
    assert figures(ledger)[1:] == (1, False)
    assert imported(store, FORMS["pretty-printed"], run_id=run_id) == []
    store.rebuild()
    assert figures(ledger) == (4321, 0, True)


@pytest.mark.databases("sqlite", "postgresql")
def test_deleting_a_line_that_held_no_spans_ends_the_gap(store, ledger):
    imported(store, "\n".join(["Spans of last night", *LINES]))
    assert figures(ledger) == (321, 1, False)
    imported(store, FORMS["lines"])
    assert figures(ledger) == (321, 0, True)


@pytest.mark.databases("sqlite", "postgresql")
def test_a_file_that_is_still_being_written_has_one_gap_until_it_is_whole(store, ledger):
    for end, expected in ((len(LINES[0]) + 50, (1, 1, False)), (-50, (21, 1, False)), (None, (321, 0, True))):
        imported(store, FORMS["lines"][:end])
        assert figures(ledger) == expected


def test_a_download_that_was_cut_off_leaves_a_gap_on_the_run_it_was_meant_for(store, ledger):
    whole = formats.jaeger(REQUESTS[1])
    imported(store, LINES[0], run_id="r")
    for _ in range(2):
        imported(store, whole[:-200], run_id="r")
    imported(store, LINES[2], run_id="r")
    assert figures(ledger) == (301, 1, False)
    imported(store, whole, run_id="r")
    assert figures(ledger) == (321, 0, True)


@pytest.mark.databases("sqlite", "postgresql")
def test_pruning_a_run_takes_its_gap_along(store, ledger):
    imported(store, f"{LINES[0]}\n{LINES[1][:90]}")
    store.catch_up()
    store.prune(PruneSelection("r"))
    imported(store, LINES[0])
    assert figures(ledger) == (1, 0, True)


@pytest.mark.databases("sqlite", "postgresql")
def test_the_latest_import_decides_the_run_and_gaps_move_along(store, ledger):
    text = "\n".join([LINES[0], LINES[1][:90], LINES[2], json.dumps(request(chat(span_id="0" * 16)))])
    imported(store, text)
    for run_id in ("a-very-long-name", "b", "a-very-long-name", "c"):
        imported(store, text, run_id=run_id)
        assert runs(ledger) == {run_id: (301, 2)}
    imported(store, text)
    store.rebuild()
    assert runs(ledger) == {"c": (301, 2)}


@pytest.mark.databases("sqlite", "postgresql")
def test_filing_again_keeps_the_fuller_copy(store, ledger):
    says = {"gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Hello"}]}])}
    text = json.dumps(request(chat(more=says)))
    imported(store, text, run_id="first")
    imported(store, text, run_id="second", keep_content=False)
    (row,) = ledger.run_usage("second").items
    assert row.steps[0].content == "Hello"


def test_the_command_reads_files_and_standard_input_under_one_run(database, ledger, tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{LINES[0]}\nbroken\n{LINES[1]}\n", encoding="utf-8")
    arguments = ("import", "a.jsonl", "-", "--run", "night/1", "--db", database)
    result = spanledger(*arguments, input=gzip.compress(LINES[2].encode()), text=False, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, b"Imported 3 spans.\n")
    assert result.stderr.startswith(b"a.jsonl, line 2: ")
    assert runs(ledger) == {"night/1": (321, 1)}
