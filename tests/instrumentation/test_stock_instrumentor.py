"""A LangChain instrumentor that is not as we know it: edited as a later release might be, or the application's own."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from opentelemetry.instrumentation import langchain as stock

from tests.support.programs import ROOT

PRELUDE = """
    import json, logging, sys
    from concurrent.futures import ThreadPoolExecutor
    from langchain_core.language_models import BaseChatModel
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from spanledger.instrumentation import instrument, run, task

    exporter, application, warnings = InMemorySpanExporter(), TracerProvider(), []
    application.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(application)
    listener = logging.Handler(logging.WARNING)
    listener.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger().addHandler(listener)

    def ask():
        usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
        model = GenericFakeChatModel(messages=iter([AIMessage("Twelve.", usage_metadata=usage)]))
        graph = StateGraph(MessagesState).add_node("ask", lambda state: {"messages": model.invoke(state["messages"])})
        exporter.clear()
        answer = graph.add_edge(START, "ask").compile().invoke({"messages": [("user", "Any secret tea?")]})
        assert answer["messages"][-1].content == "Twelve."
        spans = exporter.get_finished_spans()
        return {
            "model spans": sum(span.name.endswith(".chat") for span in spans),
            "mended": any("spanledger.elapsed_ms" in span.attributes for span in spans),
            "prompts": any("secret" in span.to_json() for span in spans),
        }
"""
WHOLE = {"model spans": 1, "mended": True, "prompts": False}
UNMENDED = WHOLE | {"mended": False}
UNTRACED = {"model spans": 0, "mended": False, "prompts": False}
STOCK = {"model spans": 1, "mended": False, "prompts": True}


def result_of(script, *arguments, packages=""):
    command = [sys.executable, "-c", textwrap.dedent(PRELUDE + script), *map(str, arguments)]
    env = {**os.environ, "PYTHONPATH": str(packages)}
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env, cwd=ROOT)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def edited_instrumentor(folder, pattern, replacement):
    """A copy that shadows the installed one, with the edit made in its sources and in its files' names."""
    copy = folder / "opentelemetry/instrumentation/langchain"
    shutil.copytree(Path(stock.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    edits = 0
    for file in list(copy.glob("*.py")):
        source, count = re.subn(pattern, replacement, file.read_text())
        file.unlink()
        file.with_stem(re.sub(pattern, replacement, file.stem)).write_text(source)
        edits += count
    assert edits
    return folder


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.programs)


@pytest.mark.parametrize(
    ("pattern", "replacement", "loss", "traced", "after_shutdown"),
    [
        (r"\b_end_span\b", "_finish_span", "calls lack their messages", UNMENDED, UNTRACED),
        slow(r"\b_create_span\b", "_open_span", "calls lack their messages", UNMENDED, UNTRACED),
        slow(r"\.spans\b", ".holders", "calls lack their messages", UNMENDED, UNTRACED),
        slow(r"\bchildren\b", "below", "calls lack their messages", UNMENDED, UNTRACED),
        slow(r"\bSpanHolder\b", "Holder", "calls lack their messages", UNMENDED, UNTRACED),
        slow(r"\bTraceloopCallbackHandler\b", "Handler", "calls lack their messages", UNMENDED, UNTRACED),
        slow(r"\bLANGGRAPH_GRAPH_SPAN_KEY\b", "GRAPH_KEY", "calls lack their messages", UNMENDED, UNTRACED),
        slow(r"\bshould_send_prompts\b", "sends", "prompts and answers go on", WHOLE | {"prompts": True}, UNTRACED),
        slow(r"\blanggraph_utils\b", "graphs", "drawn anew", WHOLE, UNTRACED),
        slow(r"\bdetect_vendor_from_class\b", "vendor_of", "table of vendors", WHOLE, UNTRACED),
        slow(r"\bcontext_api\b", "contexts", "logs an error", WHOLE, UNTRACED),
        slow(r"BaseChatOpenAI\._agenerate", "BaseChatOpenAI._gone", "lack some detail", WHOLE, UNTRACED),
        slow(r"BaseCallbackManager\.__init__", "Gone.__init__", "may not be recorded", UNTRACED, UNTRACED),
        slow(r"from wrapt import", "from moved import", "may not be recorded", UNTRACED, UNTRACED),
        slow(
            r"(?<=import )wrap_function_wrapper|(wrap_function_wrapper)\(",
            lambda found: "wrap(" if found[1] else "wrap_function_wrapper as wrap",
            "still traced after shutdown()",
            WHOLE,
            WHOLE,
        ),
    ],
)
@pytest.mark.programs
def test_a_missing_name_costs_one_warning_and_its_own_patch(
    pattern, replacement, loss, traced, after_shutdown, tmp_path
):
    script = """
    plain = vars(ThreadPoolExecutor)["submit"], vars(BaseChatModel)["stream"]
    instrument(database=None)
    tracing = instrument(database=sys.argv[1], content=True)
    assert vars(ThreadPoolExecutor)["submit"] is not plain[0] and vars(BaseChatModel)["stream"] is not plain[1]
    with run("r"), task():
        traced = ask()
    assert tracing.flush()
    tokens = tracing.ledger.run_summary("r").total_tokens
    tracing.shutdown()
    print(json.dumps([traced, tokens, ask(), warnings]))
    """
    packages = edited_instrumentor(tmp_path, pattern, replacement)
    before, tokens, after, warnings = result_of(script, tmp_path / "x.db", packages=packages)
    (warning,) = warnings
    assert loss in warning
    assert (before, after) == (traced, after_shutdown)
    assert (tokens or 0) == 110 * traced["model spans"]


@pytest.mark.programs
def test_the_applications_own_instrumentor_is_given_back_as_it_was():
    script = """
    from langchain_core.callbacks import BaseCallbackManager
    from opentelemetry.instrumentation.langchain import LangchainInstrumentor
    LangchainInstrumentor().instrument()
    (handler,) = BaseCallbackManager([]).inheritable_handlers
    stock_class, seen, starts = type(handler), [ask()], []

    def instrumented_and_shut_down(meanwhile=lambda: None):
        tracing = instrument(database=None)
        meanwhile()
        seen.append(ask())
        tracing.shutdown()
        seen.append(ask())

    def patch_over_ours():
        class Theirs(type(handler)):
            def on_chat_model_start(self, *args, **kwargs):
                starts.append(1)
                super().on_chat_model_start(*args, **kwargs)

        handler.__class__ = Theirs

    instrumented_and_shut_down()
    assert type(handler) is stock_class
    instrumented_and_shut_down(patch_over_ours)
    instrumented_and_shut_down()
    print(json.dumps([seen, len(starts), warnings]))
    """
    assert result_of(script) == [[STOCK, *[WHOLE, STOCK] * 3], 4, []]


@pytest.mark.programs
def test_the_application_can_start_the_instrumentor_after_our_shutdown():
    script = """
    from opentelemetry.instrumentation.langchain import LangchainInstrumentor
    instrument(database=None).shutdown()
    LangchainInstrumentor().instrument()
    print(json.dumps([ask(), warnings]))
    """
    assert result_of(script) == [UNMENDED, []]
