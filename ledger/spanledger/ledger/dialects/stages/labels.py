"""Stage 4: reading where a span belongs: its agent, session and LangGraph node, and what the application declares.

The declarations are the `spanledger.*` attributes and `user.id`, which mean the same from every producer.
"""

from typing import Any

from spanledger.ledger import attributes as names
from spanledger.ledger.budgets import ALL, BUDGET_PERIODS, MAX_DIMENSION_CHARS
from spanledger.ledger.dialects.producers.conventions import OPERATION, Reader
from spanledger.ledger.dialects.producers.developers import with_developer
from spanledger.ledger.dialects.stages.keys import FLAT_NODE_KEYS, NODE_NAME, KeyProfile
from spanledger.ledger.dialects.values import NumberReader, boolean, dig, parsed
from spanledger.ledger.facts import BudgetStop, CallLabels, Fact, Labels, Marker, StatusReport, TaskEnd
from spanledger.ledger.privacy.credentials import masked, masked_name
from spanledger.ledger.spans import Attributes, SpanData, tags_in
from spanledger.ledger.text import free_text, label

_NO_LABELS = Labels()
_NO_CALL_LABELS = CallLabels()
_NO_TASK_END = TaskEnd()


class NoIdentity(Exception):
    """A span lacks the ids to file it by."""


def read_labels(fact: Fact, reader: Reader, span: SpanData, keys: KeyProfile, numbers: NumberReader) -> None:
    if agent := reader.agent(span):
        fact.agent = label(agent)
    if session := reader.session(span):
        fact.session_id = label(session)
    if keys.has_node:
        fact.node = _node_of(span.attributes)
    if keys.has_declared:
        _read_declared(fact, span.attributes, numbers)
    fact.labels = with_developer(fact.labels, reader, span)


def _read_declared(fact: Fact, attributes: Attributes, numbers: NumberReader) -> None:
    get = attributes.get
    fact.session_id = label(get(names.SESSION_ID)) or fact.session_id
    fact.interrupted = fact.interrupted or bool(boolean(get(names.INTERRUPTED)))
    fact.parent_is_elsewhere = fact.parent_is_elsewhere or bool(boolean(get(names.PARENT_UNRECORDED)))
    if (labels := _labels(attributes)) != _NO_LABELS:
        fact.labels = labels
    if names.MARKER in attributes:
        fact.marker = _marker(fact, attributes, numbers)
        fact.role = "marker" if fact.marker else "other"
        return
    if fact.role in ("model", "tool") and (call_labels := _call_labels(attributes, numbers)) != _NO_CALL_LABELS:
        fact.call_labels = call_labels
    task_end = _task_end(attributes, numbers)
    if not boolean(get(names.TASK_INHERITED)) and (labels.task_id or task_end != _NO_TASK_END):
        task_end.is_workflow = get(OPERATION) == "invoke_workflow"
        fact.task_end = task_end


def _labels(attributes: Attributes) -> Labels:
    get = attributes.get
    return Labels(
        run_id=label(get(names.RUN_ID)),
        task_id=label(get(names.TASK_ID)),
        subject=(subject := free_text(get(names.TASK_SUBJECT))) and masked_name(subject),
        subject_id=label(get(names.TASK_SUBJECT_ID)),
        tool_invocation_mode=label(get(names.TOOL_INVOCATION_MODE)),
        tags=tags_in(attributes),
        in_subagent=get(names.NESTING) == "subagent",
        user=label(get(names.USER_ID)),
    )


def _call_labels(attributes: Attributes, numbers: NumberReader) -> CallLabels:
    get = attributes.get
    return CallLabels(
        elapsed_ms=numbers.milliseconds(get(names.ELAPSED_MS)),
        first_item_ms=numbers.milliseconds(get(names.FIRST_ITEM_MS)),
        first_text_ms=numbers.milliseconds(get(names.FIRST_TEXT_MS)),
        had_event=boolean(get(names.HAD_EVENT)),
        metric_key=label(get(names.METRIC_KEY)),
        call_kind=label(get(names.CALL_KIND)),
        event_id=label(get(names.EVENT_ID)),
        event_name=label(get(names.EVENT_NAME)),
        used_fallback=boolean(get(names.USED_FALLBACK)),
        deduplicated_from=label(get(names.DEDUPLICATED_FROM)),
    )


def _task_end(attributes: Attributes, numbers: NumberReader) -> TaskEnd:
    get = attributes.get
    return TaskEnd(
        status=label(get(names.TASK_STATUS)),
        wall_time_ms=numbers.milliseconds(get(names.TASK_WALL_TIME_MS)),
        diagnostic_code=label(get(names.DIAGNOSTIC_CODE)),
        default_diagnostic_code=label(get(names.DEFAULT_DIAGNOSTIC_CODE)),
        skip_reason=(reason := free_text(get(names.TASK_SKIP_REASON))) and masked(reason),
        open_spans=_span_ids(get(names.TASK_OPEN_SPANS)),
        open_calls=_span_ids(get(names.TASK_OPEN_CALLS)),
    )


def _span_ids(value: Any) -> tuple[str, ...]:
    return tuple(filter(None, map(label, value))) if isinstance(value, list | tuple) else ()


def _marker(fact: Fact, attributes: Attributes, numbers: NumberReader) -> Marker | None:
    get = attributes.get
    match get(names.MARKER):
        case "run_start":
            return Marker("run_start", label(get(names.RUN_EXECUTION_ID)))
        case "run_end":
            status, error = label(get(names.RUN_STATUS)), free_text(get(names.RUN_ERROR_MESSAGE))
            return Marker("run_end", label(get(names.RUN_EXECUTION_ID)), status, error)
        case "dropped":
            return Marker("dropped", dropped_spans=numbers.count(get(names.DROPPED_SPANS)) or 0)
        case "subagent":
            return Marker("subagent", report=_status_report(fact, attributes, numbers))
        case "budget_stop" if (period := get(names.BUDGET_PERIOD)) in BUDGET_PERIODS:
            dimension, model = label(get(names.BUDGET_DIMENSION)) or ALL, label(get(names.BUDGET_MODEL))
            return Marker("budget_stop", stop=BudgetStop(dimension[:MAX_DIMENSION_CHARS], period, model))
    return None


def _status_report(fact: Fact, attributes: Attributes, numbers: NumberReader) -> StatusReport:
    def get(name: str) -> Any:
        return attributes.get(names.SUBAGENT_PREFIX + name)

    task_id, tool_call_id = label(get("task_id") or attributes.get(names.TASK_ID)), label(get("tool_call_id"))
    if not (fact.session_id and task_id and tool_call_id):
        raise NoIdentity("a sub-agent status report needs a session id, a task id and a tool call id")
    return StatusReport(
        task_id=task_id,
        tool_call_id=tool_call_id,
        execution_id=label(get("execution_id")),
        name=label(get("name")),
        model=label(get("model")),
        # Senders cannot tell these two from absent when they are 0.
        total_tokens=numbers.count(get("total_tokens")) or None,
        duration_ms=numbers.milliseconds(get("duration_ms")) or None,
        tool_use_count=numbers.count(get("tool_use_count")),
        tool_status=label(get("tool_status")),
        agent_status=label(get("agent_status")),
    )


def _node_of(attributes: Attributes) -> str | None:
    for key in FLAT_NODE_KEYS:
        if key in attributes:
            return label(attributes[key])
    metadata = attributes.get("metadata")
    return label(dig(parsed(metadata), NODE_NAME)) if isinstance(metadata, str) and NODE_NAME in metadata else None
