"""Keeping text off the spans that we and the LangChain instrumentor export. Other spans are the application's own."""

import json
import re
import sys
from functools import lru_cache, partial
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Span
from opentelemetry.trace import Status, StatusCode

from spanledger.instrumentation._export.sdk_spans import opens_a_task, scope_of
from spanledger.instrumentation._shared.runtime import LANGCHAIN, TRACER_NAME, runtime
from spanledger.instrumentation._shared.span_attributes import error_attributes, exported_message
from spanledger.instrumentation._shared.span_text import TaskText, attach_task_text, error_message_of, task_text_of
from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.producers import meter
from spanledger.ledger.dialects.producers.conventions import OPERATION
from spanledger.ledger.dialects.values import parsed
from spanledger.ledger.privacy.credentials import masked, masked_json, masked_name

# The instrumentor sets these whatever its content setting.
_TEXT_KEYS = ("gen_ai.system_instructions", "gen_ai.tool.definitions", "gen_ai.tool.description")
_METADATA_THAT_STAYS = frozenset(
    (
        *("thread_id", "session_id", "gen_ai.agent.name", "lc_agent_name", "lc_tool_call_id"),
        *("langgraph_node", "langgraph_step", "ls_provider", "ls_model_name", "ls_model_type"),
    )
)
_METERS_TEXT = ("gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.tool.call.result")
_FRAME = re.compile(r'^ {2}File "[^"\n]+", line \d+, in \S+$', re.MULTILINE)


def span_started(span: Span, parent_context: Context | None) -> None:
    """Attach to a span the remembered text of its task, against which its errors are redacted."""
    parent = trace.get_current_span(parent_context)
    text = TaskText(is_complete=runtime.meter) if span.parent is None or span.parent.is_remote else task_text_of(parent)
    if opens_a_task(_attributes_in(span)):
        text = text.for_a_task()
    elif _has_unseen_text(span, parent):
        text.is_complete = False
    attach_task_text(span, text)


def _has_unseen_text(span: Span, parent: trace.Span) -> bool:
    """True for a call whose text we do not see in full, which is any call but LangChain's."""
    scope = scope_of(span)
    if scope == meter.SCOPE:
        return scope_of(parent) != LANGCHAIN
    return scope != LANGCHAIN and OPERATION in _attributes_in(span)


def span_ending(span: Span, *, with_langchain: bool) -> None:
    """Remove the text from a span that is about to be exported, or mask its credentials if text is wanted."""
    attributes, scope = _attributes_in(span), scope_of(span)
    if scope == LANGCHAIN and with_langchain:
        with_text = runtime.exports_langchain_content()
        (_mask if with_text else _remove_text)(attributes)
        if span.status.description or any(event.name == "exception" for event in span.events):
            _filter_errors(span, with_text=with_text)
    elif scope == TRACER_NAME and runtime.export_content:
        _mask(attributes)
    elif scope == meter.SCOPE and runtime.export_content:  # its figures come in pieces, which masking could change
        _mask(texts := {key: attributes[key] for key in _METERS_TEXT if key in attributes})
        attributes |= texts
    if span.parent is None or span.parent.is_remote or opens_a_task(attributes):
        task_text_of(span).forget()


def _attributes_in(holder: Any) -> dict[str, Any]:
    """The dict behind a span's or event's attributes. SDKs 1.43 to 1.45 freeze the mapping before a span has ended."""
    attributes: dict[str, Any] = holder._attributes._dict
    return attributes


def _remove_text(attributes: dict[str, Any]) -> None:
    prefix = f"{sys.modules[f'{LANGCHAIN}.config'].Config.metadata_key_prefix}."
    for key in list(filter(partial(_is_text_or_tag, prefix), attributes)):
        if not key.removeprefix(prefix).startswith(names.TAG_PREFIX):
            del attributes[key]
        elif isinstance(attributes[key], str):
            attributes[key] = masked_name(attributes[key])


@lru_cache(maxsize=1024)
def _is_text_or_tag(metadata_prefix: str, key: str) -> bool:
    """True for the key of text, which is removed, or of a tag, which may hold a credential."""
    name = key.removeprefix(metadata_prefix)
    if name.startswith(names.PREFIX):
        return name.startswith(names.TAG_PREFIX)
    return key in _TEXT_KEYS or (name != key and name not in _METADATA_THAT_STAYS)


def _mask(attributes: dict[str, Any]) -> None:
    for key, value in list(attributes.items()):
        if isinstance(value, tuple):
            attributes[key] = tuple(masked_json(list(value)))
        elif not isinstance(value, str):
            continue
        elif names.PREFIX in key:
            attributes[key] = masked_name(value) if "tag." in key else value
        elif (hidden := masked_json({key: value})[masked(key)]) != value:
            structure = parsed(value)  # which masking the text itself could break
            attributes[key] = hidden if structure is None else json.dumps(masked_json(structure), ensure_ascii=False)


def _filter_errors(span: Span, *, with_text: bool) -> None:
    events = [_attributes_in(event) for event in span.events if event.name == "exception"]
    kind = _attributes_in(span).get("error.type") or (events and events[-1]["exception.type"].rpartition(".")[2])
    whole = events[-1].get("exception.message", "") if events else span.status.description or ""
    message = error_message_of(whole, task_text_of(span), kind=kind or None)
    exported = exported_message(span, message, with_text=with_text)
    for key, value in error_attributes(kind or None, message, with_text=with_text).items():
        _attributes_in(span).setdefault(key, value)
    if span.status.description:
        span._status = Status(StatusCode.ERROR, exported)
    for event in events:
        trace_text = event.get("exception.stacktrace", "")
        # A stack trace holds the messages of the error and of its causes, and lines of code.
        frames = _FRAME.findall(trace_text.replace(whole, ""))
        event["exception.stacktrace"] = masked(trace_text) if with_text else "\n".join(frames)
        event["exception.message"] = exported
