"""A mark is planted wherever users' text can enter, and looked for wherever it could come out."""

import asyncio
import json
import logging
import sys
from contextlib import closing, contextmanager, suppress
from typing import TypedDict

import httpx
import openai
import pytest
from google.protobuf.json_format import MessageToJson
from langchain_core.documents import Document
from langchain_core.output_parsers import JsonOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from spanledger.instrumentation import instrument, model_call, run, task, tool_call
from spanledger.ledger import BadInput, Ledger
from spanledger.ledger.store import Store
from tests.support import provider as scripted
from tests.support.agents import agent_for, model_for
from tests.support.provider import Reply, ToolCall
from tests.support.remains import stored_bytes
from tests.support.terminal import run_command

# Plain words in lower case are the hardest marks, since nothing in their form gives them away.
PLACES = "system prompt answer argument result described metadata configured variable query document payload"
MARKS = {place: f"zq{place}" for place in PLACES.split()}
SECRETS = {
    "key": "sk-proj-zs1AbCdEfGhIjKlMnOp",
    "bearer": "Authorization: Bearer zs2tokenvalue",
    "password": "postgresql://app:zs3password@db.example/shop",
    "query": "https://api.example/v1?api_key=zs4queryvalue",
}
ALL_SECRETS = " ".join(SECRETS.values())
SECRET_MARKS = ("zs1", "zs2", "zs3", "zs4", "zs5")


@tool
def order(quantity: int) -> str:
    """Orders some."""
    return "ordered"


class Notes(BaseRetriever):
    def _get_relevant_documents(self, query, *, run_manager):
        return [Document(f"the {MARKS['document']} notes")]


class State(TypedDict):
    question: str


def said(place):
    return f"please {MARKS[place]} kindly"


def ask(agent, **config):
    agent.invoke({"messages": [("user", f"{said('prompt')} {ALL_SECRETS}")]}, config)


def with_tool(provider, action, **options):
    def stock(item: str) -> str:
        return action(item)

    stock.__doc__ = said("described")
    request = ToolCall("stock", {"item": MARKS["argument"], "password": "zs5 field"})
    provider.add(Reply(said("answer"), (request,)))
    return agent_for(provider, tools=[stock], system_prompt=said("system"), **options)


def raising(make_error):
    def action(value):
        raise make_error(value)

    return action


def succeeds(provider):
    agent = with_tool(provider, lambda item: f"{said('result')} {ALL_SECRETS}")
    provider.add(Reply(f"{said('answer')} {ALL_SECRETS}"))
    metadata = {"note": said("metadata"), "api_key": "zs5 metadata", "spanledger.call_kind": "lookup"}
    ask(agent, metadata=metadata, configurable={"thread_id": "chat-7", "whom": said("configured")})


def fetches_a_url(provider):
    def fetch(item):
        request = httpx.Request("GET", f"https://app:zs3password@stock.example/{item}?api_key=zs4queryvalue&q={item}")
        httpx.Response(404, request=request).raise_for_status()

    ask(with_tool(provider, fetch))


def refuses_the_prompt(provider, monkeypatch):
    fail = scripted._Handler._fail
    with monkeypatch.context() as patch:
        patch.setattr(scripted._Handler, "_fail", lambda handler, status, _: fail(handler, status, said("prompt")))
        provider.add(Reply(status=400))
        asyncio.run(model_for("anthropic", provider).ainvoke(said("prompt")))


def cannot_parse(provider):
    provider.add(Reply(f"{said('answer')} {ALL_SECRETS}"))
    chain = ChatPromptTemplate([("user", "{words}")]) | model_for("openai", provider) | JsonOutputParser()
    chain.invoke({"words": said("variable")})


def raises_the_answer(provider):
    provider.add(Reply(MARKS["answer"]))
    raise ValueError(model_for("openai", provider).invoke("hello").text)


def fails_in_a_node(provider):
    graph = StateGraph(State).add_node("check", raising(lambda state: ValueError(state["question"])))
    graph.add_edge(START, "check").compile().invoke({"question": said("variable")})


def raises_a_document(provider):
    raise LookupError(Notes().invoke(said("query"))[0].page_content)


def uses_a_plain_sdk(provider):
    provider.add(Reply(said("answer")))
    with openai.OpenAI(base_url=f"{provider.url}/v1", api_key="none") as client:
        answer = client.chat.completions.create(model="gpt-5-mini", messages=[{"role": "user", "content": "hello"}])
    raise ValueError(f"the verdict is unclear in {answer.choices[0].message.content}")


def loops_on_a_plain_sdk(provider):
    request = ToolCall("stock", {"item": MARKS["argument"], "password": "zs5 field"})
    provider.add(Reply(f"{said('answer')} {ALL_SECRETS}", (request,)), Reply(said("answer")))
    messages = [{"role": "system", "content": said("system")}, {"role": "user", "content": ALL_SECRETS}]
    with openai.OpenAI(base_url=f"{provider.url}/v1", api_key="none") as client:
        with model_call("gpt-5-mini"):  # under which the meter's span has another form
            answer = client.chat.completions.create(model="gpt-5-mini", messages=messages).choices[0].message
        result = {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": f"{said('result')} {ALL_SECRETS}"}
        client.chat.completions.create(model="gpt-5-mini", messages=[*messages, answer, result])


def declares_its_calls(provider):
    with model_call("gpt-5-mini", messages=[{"role": "user", "content": f"{said('prompt')} {ALL_SECRETS}"}]) as call:
        call.usage(input_tokens=10, output_tokens=5)
        call.response(text=said("answer"))
        call.requested_tool("stock", arguments={"item": MARKS["argument"], "password": "zs5 field"})
    with tool_call("stock") as call:
        call.result(f"{said('result')} {ALL_SECRETS}")
    with tool_call("stock"):
        raise KeyError(MARKS["argument"])


def chained(item):
    try:
        int(item)
    except ValueError as cause:
        raise RuntimeError("warehouse offline") from cause


def plant(provider, monkeypatch):
    """Runs each case as a task. The last failure ends the run too."""
    cases = {
        "succeeds": succeeds,
        "url": fetches_a_url,
        "pydantic": lambda provider: order.invoke({"quantity": MARKS["argument"]}),
        "unquoted": lambda provider: ask(with_tool(provider, raising(lambda item: OSError(f"no shelf for {item}")))),
        "chained": lambda provider: ask(with_tool(provider, chained)),
        "interrupt": lambda provider: ask(
            with_tool(provider, lambda item: interrupt(said("payload")), checkpointer=InMemorySaver()),
            configurable={"thread_id": "chat-8"},
        ),
        "refused": lambda provider: refuses_the_prompt(provider, monkeypatch),
        "answer": raises_the_answer,
        "node": fails_in_a_node,
        "document": raises_a_document,
        "sdk": uses_a_plain_sdk,
        "loop": loops_on_a_plain_sdk,
        "declared": declares_its_calls,
    }
    with suppress(ValueError), run("r"):
        for name, case in cases.items():
            with suppress(Exception), task(name):
                case(provider)
        with task("reported") as current:
            provider.add(Reply(said("answer")))
            current.fail(f"rejected {model_for('openai', provider).invoke('hello').text}")
        with task(SECRETS["password"], tags={"endpoint": SECRETS["query"]}) as current:
            current.skip(SECRETS["bearer"])
        with task("parser"):
            cannot_parse(provider)


def held_by(database):
    with closing(Store(database).open(create=False)) as store:
        return stored_bytes(store).decode("latin-1")


@pytest.fixture
def cli(capfd, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
    return lambda *arguments: run_command(capfd, monkeypatch, *arguments)


def printed_by_commands(cli, database, task_ids):
    commands = [
        *(
            [name, *form]
            for name in ("report", "failures", "tools", "usage", "dimensions")
            for form in ([], ["--json"])
        ),
        *(["task", task_id, *form] for task_id in task_ids for form in ([], ["--json"])),
        ["find"],
        ["compare", "r", "r"],
        ["export", "--steps"],
        ["export", "calls", "--format", "csv"],
        ["rebuild"],
        ["erase", "--where", "session=chat-7", "--yes"],
        ["prune", "r", "--yes"],
    ]
    outcomes = [cli(*command, "--db", database) for command in commands]
    assert [outcome.err for outcome in outcomes if outcome.status not in (0, 1)] == []
    return "".join(outcome.out + outcome.err for outcome in outcomes)


def saved(exported, folder):
    (folder / "spans.json").write_text(MessageToJson(encode_spans(exported.get_finished_spans())))
    return folder / "spans.json"


def marks_in(haystack):
    return {mark for mark in (*MARKS.values(), *SECRET_MARKS) if mark in haystack}


def marks_of(places):
    return {MARKS[place] for place in places.split()}


@contextmanager
def recording(database, **settings):
    try:
        yield instrument(database=database, **settings)
    finally:
        instrument(database=None).shutdown()


IN_THE_LEDGER = marks_of("system prompt answer argument result variable document")


@pytest.mark.parametrize(("content", "export_content"), [(None, None), (True, None), (None, True)])
def test_text_goes_only_where_it_was_asked_for_and_credentials_go_nowhere(
    content, export_content, database, exported, provider, monkeypatch, caplog, cli
):
    caplog.set_level(logging.DEBUG, "spanledger")
    with recording(database, content=content, export_content=export_content) as tracing:
        plant(provider, monkeypatch)
        assert tracing.flush()
        rows = tracing.ledger.run_usage("r").items
        stored = held_by(database)
    on_spans = encode_spans(exported.get_finished_spans()).SerializeToString().decode("latin-1")
    printed = printed_by_commands(cli, database, [row.task_id for row in rows[:2] + rows[-2:]])

    assert [row.status for row in rows].count("failed") == 12
    assert marks_in(on_spans) == (set(MARKS.values()) - marks_of("configured") if export_content else set())
    assert marks_in(stored) == marks_in(printed) == (IN_THE_LEDGER if content else set())
    assert marks_in(caplog.text) == set()


def figures_of(ledger):
    rows = ledger.run_usage("r").items
    return [
        (row.status, row.error_type, row.diagnostic_code, row.gaps, row.estimated_cost_usd, len(row.steps))
        for row in rows
    ]


MORE = "For more information check: https://developer.mozilla.org/…"


def test_without_text_failures_still_say_what_went_wrong(tmp_path, exported, provider, monkeypatch):
    with recording(tmp_path / "ledger.db") as tracing:
        plant(provider, monkeypatch)
        assert tracing.flush()
        rows = {row.subject_path: row for row in tracing.ledger.run_usage("r").items}
        run_error, detail = tracing.ledger.run_summary("r").error_message, tracing.ledger.task(rows["succeeds"].task_id)
    assert {name: (row.error_type, row.error_message) for name, row in rows.items() if row.error_message} == {
        "url": ("HTTPStatusError", f"Client error '404 Not Found' for url https://stock.example/… {MORE}"),
        "pydantic": ("ValidationError", "1 validation error for order … (int_parsing)"),
        "unquoted": ("OSError", "no shelf for …"),
        "chained": ("RuntimeError", "warehouse offline"),
        "refused": ("AnthropicInvalidRequestError", "400 …"),
        "answer": ("ValueError", "…"),
        "node": ("ValueError", "…"),
        "document": ("LookupError", "…"),
        "sdk": ("ValueError", "the verdict is unclear in …"),
        "declared": ("KeyError", "…"),
        "reported": (None, "rejected …"),
        "parser": ("OutputParserException", "Invalid json output: …"),
    }
    assert run_error == "OutputParserException: Invalid json output: …"
    with_secrets = len(ALL_SECRETS) + 1
    assert [(step.role, detail.step_chars[step.step_index]) for step in detail.steps] == [
        ("system", len(said("system"))),
        ("human", len(said("prompt")) + with_secrets),
        ("ai", len(said("answer"))),
        ("tool", len(said("result")) + with_secrets),
        ("ai", len(said("answer")) + with_secrets),
    ]
    assert (detail.session_id, detail.calls[0].call_kind, detail.steps[3].name) == ("chat-7", "lookup", "stock")
    assert "content=True" in detail.hints[0]


def test_a_ledger_behind_the_exporter_keeps_no_text_if_told_so(tmp_path, exported, provider, monkeypatch, cli):
    with recording(tmp_path / "own.db", export_content=True) as tracing:
        plant(provider, monkeypatch)
        assert tracing.flush()
        expected = [figures[:-1] for figures in figures_of(tracing.ledger)]
    spans = saved(exported, tmp_path)
    (tmp_path / "behind").mkdir()
    database = str(tmp_path / "behind" / "ledger.db")
    assert cli("import", spans, "--no-content", "--db", database).status == 0
    assert marks_in(held_by(database)) == set()
    with Ledger(database) as ledger:
        assert [figures[:-1] for figures in figures_of(ledger)] == expected


@pytest.mark.parametrize(
    ("message", "code", "cut_off"),
    [
        ("service said {'detail': 'prompt is too long'}", "context_length_exceeded", 0),
        ("service said 'socket hang up'", "task_failed", 1),
        ("service said 'status code 429, socket closed'", "rate_limited", 0),
    ],
)
def test_what_only_the_values_told_still_reaches_a_ledger_behind_the_exporter(
    message, code, cut_off, tmp_path, exported, cli
):
    with recording(None), run("r"), suppress(RuntimeError), task(), model_call("gpt-5-mini"):
        raise RuntimeError(message)
    spans = saved(exported, tmp_path)
    cli("import", spans, "--db", tmp_path / "ledger.db")
    (row,) = json.loads(cli("find", "--json", "--db", tmp_path / "ledger.db").out)["items"]
    assert row["error_message"].startswith("service said …")
    assert (row["diagnostic_code"], row["gaps"]["cut_off_calls"]) == (code, cut_off)


def test_an_error_that_the_model_is_shown_is_the_same_reason_the_next_time(tmp_path, exported, provider):
    failures = [OSError("conveyor jammed near the dock"), OSError("conveyor jammed near the dock " + MARKS["argument"])]

    @tool
    def stock(item: str) -> str:
        """Looks."""
        raise failures.pop(0)

    provider.add(Reply("Sorry."))
    with recording(tmp_path / "ledger.db") as tracing:
        with run("r"), task() as current:
            with pytest.raises(OSError, match="jammed") as first:
                stock.invoke({"item": MARKS["argument"]})
            model_for("openai", provider).invoke(f"Error: {first.value}")
            with pytest.raises(OSError, match="jammed"):
                stock.invoke({"item": MARKS["argument"]})
        assert tracing.flush()
        messages = [call.error_message for call in tracing.ledger.task(current.task_id).calls if call.type == "tool"]
    assert messages == ["conveyor jammed near the dock", "conveyor jammed near the dock …"]


OTEL = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@pytest.mark.parametrize(
    ("variables", "arguments", "is_kept", "is_exported"),
    [
        ({"SPANLEDGER_CONTENT": "True"}, {}, True, False),
        ({"SPANLEDGER_CONTENT": "1", OTEL: "true"}, {"content": False, "export_content": False}, False, False),
        ({"SPANLEDGER_CONTENT": "false", OTEL: "false"}, {"content": True, "export_content": True}, True, True),
        ({OTEL: "SPAN_ONLY"}, {}, False, True),
        ({OTEL: "EVENT_ONLY"}, {}, False, False),
        ({"TRACELOOP_TRACE_CONTENT": "true"}, {}, False, True),
        ({"TRACELOOP_TRACE_CONTENT": "true", OTEL: "false"}, {}, False, False),
    ],
)
def test_an_argument_wins_over_a_variable(
    variables, arguments, is_kept, is_exported, tmp_path, exported, provider, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    provider.add(Reply("Yes."))
    with recording(tmp_path / "ledger.db", **arguments) as tracing:
        with run("r"), task():
            model_for("openai", provider).invoke(said("prompt"))
        assert tracing.flush()
        kept = tracing.ledger.run_usage("r").model_dump_json()
    on_spans = "".join(span.to_json() for span in exported.get_finished_spans())
    assert (bool(marks_in(kept)), bool(marks_in(on_spans))) == (is_kept, is_exported)


def test_a_misspelt_switch_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SPANLEDGER_CONTENT", "ture")
    with pytest.raises(BadInput, match="SPANLEDGER_CONTENT must be true or false"):
        instrument(database=tmp_path / "ledger.db")
