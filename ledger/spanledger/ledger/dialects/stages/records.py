"""Before the stages, for a log record: deciding what it reports, and giving it the ids and times of a span.

A record has no id. It gets one from what it says, so that a repeat is known. A text or a name gives only its length
and one byte to that, since a stored hash of the whole would let anyone check a guess.
"""

import re

from spanledger.ledger.dialects.producers.agent_logs import AgentLogs
from spanledger.ledger.dialects.producers.conventions import INFERENCE_EVENT, OPERATION, Reader
from spanledger.ledger.dialects.producers.registry import UNKNOWN_LOGS, agent_logs_of, reader_for
from spanledger.ledger.dialects.stages.keys import profile_without_reader
from spanledger.ledger.dialects.stages.signs import may_have_counts
from spanledger.ledger.dialects.values import MAX_MILLISECONDS, is_mapping, iso_time_ns
from spanledger.ledger.facts import Fact, Record
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import hex_digest, int_digest, label

_SIGNS_OF_AN_OUTCOME = ("gen_ai.response.id", "gen_ai.response.finish_reasons", "gen_ai.output.messages", "error.type")
_NAMES_NOBODY = re.compile(r"((response|request|call|use|prompt)[._]id|model|_count|_ms)$")


def prepare_record(span: SpanData) -> Reader | None:
    """Completes a record and returns its reader, or None for an ordinary log, of which nothing is kept."""
    span.name = label(span.attributes.get("event.name")) or span.name  # Codex has a place in its source as the name
    if agent := agent_logs_of(span.origin.scope):
        if span.name == INFERENCE_EVENT or agent.event(span) in agent.summaries:  # its own event says more
            return None
        if kind := agent.kind(span):
            span.record = kind
            _place_in_conversation(span, agent)
            return agent
    if is_mapping(span.body):
        span.attributes = {**span.body, **span.attributes}
    elif span.body:
        span.attributes = {"body": span.body, **span.attributes}
    reader: Reader = UNKNOWN_LOGS
    if span.name == INFERENCE_EVENT:
        span.record, span.attributes = "call", {OPERATION: "chat", **span.attributes}
        reader = reader_for(span.origin, span.attributes)
        if reader.role(span) != "model" or not _has_an_outcome(span, reader):
            reader, span.record = UNKNOWN_LOGS, "unknown"
    if reader is UNKNOWN_LOGS and not may_have_counts(span.attributes, profile_without_reader(span.attributes)):
        return None
    if agent:
        _place_in_conversation(span, agent)
    else:
        _give_ids(span, None, joins_its_trace=True)
    return reader


def finish_record(fact: Fact, span: SpanData) -> bool:
    """Marks the fact that the stages have made of a record. Returns False if it was an ordinary log after all."""
    assert span.record is not None
    fact.record = Record(span.record)
    if span.record == "unknown":
        if agent := agent_logs_of(span.origin.scope):  # its events give many sizes in tokens, such as a context's
            fact.signs = tuple(sign for sign in fact.signs if sign.input and sign.output)
            fact.session_id = label(agent.session(span))
        fact.failure = fact.task_end = fact.marker = None
        return bool(fact.signs)
    if span.record not in ("response", "call", "tool"):
        fact.record.part, fact.model_call, fact.role = fact.model_call, None, "other"
    if span.record == "start":  # it is above every prompt, each of which says whose it is
        fact.labels = None
    return True


def _has_an_outcome(span: SpanData, reader: Reader) -> bool:
    """Some producers also send the inference event for the request alone, perhaps with its input."""
    counts = reader.input_names if "embed" in str(span.attributes[OPERATION]) else reader.output_names
    return any(span.attributes.get(key) is not None for key in (*counts, *_SIGNS_OF_AN_OUTCOME))


def _place_in_conversation(span: SpanData, agent: AgentLogs) -> None:
    span.end_ns = iso_time_ns(span.attributes.get("event.timestamp")) or span.end_ns
    took_ns = round(min(agent.duration_ms(span), MAX_MILLISECONDS) * 1_000_000)
    span.start_ns = span.end_ns - took_ns
    session = label(agent.session(span))
    prompt = label(span.attributes.get(agent.prompt_id_name)) if agent.prompt_id_name else None
    conversation = (agent.name, session, prompt) if session or prompt else None
    _give_ids(span, conversation, joins_its_trace=agent.joins_its_trace)


def _give_ids(span: SpanData, conversation: object, *, joins_its_trace: bool) -> None:
    """Puts a record under the span that it names, or else in its conversation's trace, with a link to that span."""
    said = sorted((key, _without_text(key, value)) for key, value in span.attributes.items())
    sender = (span.origin.service, label(span.resource.get("service.instance.id")))
    identity = hex_digest(repr((sender, conversation, span.name, span.end_ns, span.trace_id, span.parent_id, said)))
    span.span_id = bytes.fromhex(identity)[:8]
    has_context = len(span.trace_id) == 16 and any(span.trace_id)
    if has_context and joins_its_trace:
        span.parent_is_remote = True  # the trace's spans may go to another backend, or to none
        return
    if has_context:
        span.links = [(span.trace_id, span.parent_id)]
    span.trace_id, span.parent_id = bytes.fromhex(hex_digest(repr(conversation)) if conversation else identity), b""


def _without_text(key: str, value: object) -> str:
    if isinstance(value, int | float):
        return repr(float(value)) if abs(value) < 2**63 else ""
    if isinstance(value, str):
        return value if _NAMES_NOBODY.search(key) else f"{len(value)} {int_digest(value) & 255}"
    return ""
