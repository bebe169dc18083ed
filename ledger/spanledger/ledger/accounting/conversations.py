"""Putting a coding agent's log records together: each call from its parts, and each prompt with its work.

The facts keep their ids and starts, and the result can be put together again, since an erasure stores it.
"""

from collections import defaultdict
from typing import get_args

from msgspec.structs import replace

from spanledger.ledger.facts import CallLabels, Fact, Failure, Labels, ModelCallFact, RecordKind, TaskEnd
from spanledger.ledger.pricing.catalogue import find_provider
from spanledger.ledger.pricing.sellers import can_run_anywhere
from spanledger.ledger.usage_arithmetic import UNKNOWN_TOOL

_ORDER_AT_ONE_TIME = {kind: index for index, kind in enumerate(get_args(RecordKind))}
_MAX_OPEN_REQUESTS = 64
_NEVER_ANSWERED = Failure("Cancelled", cut_off=True)


def with_records_joined(facts: list[Fact]) -> list[Fact]:
    """Takes a trace's facts, each once."""
    conversations: dict[str | None, list[Fact]] = defaultdict(list)
    joined = []
    for fact in facts:
        if fact.record and fact.session_id:
            conversations[fact.session_id].append(replace(fact))
        else:
            joined.append(fact)
    for records in conversations.values():
        records.sort(key=_order_logged)
        _join(records)
        joined += records
    return joined


def _order_logged(fact: Fact) -> tuple[int, int, bytes]:
    """A record is logged at its end, but a prompt's end has been moved to that of its work."""
    kind = _kind(fact)
    return fact.start_ns if kind == "prompt" else fact.end_ns, _ORDER_AT_ONE_TIME[kind], fact.span_id


def _join(records: list[Fact]) -> None:
    start, prompt = None, _Prompt(None)
    for fact in records:
        if _kind(fact) == "start":
            start = fact
        elif _kind(fact) == "prompt":
            prompt.close(is_last=False)
            prompt = _Prompt(fact)
            if start and not fact.parent_is_elsewhere:  # as an ancestor, it stays when earlier prompts are pruned
                fact.parent_id = start.span_id
        else:
            prompt.add(fact, _part(start).provider if start else None)
    prompt.close(is_last=True)


class _Prompt:
    """The records from one prompt to the next, which it changes in place."""

    def __init__(self, own: Fact | None) -> None:
        self._own, self._messages = own, _part(own).prompt if own else ()
        self._work: list[Fact] = []
        self._requests: list[Fact] = []
        self._by_request_id: dict[str | None, ModelCallFact] = {}
        self._hosted_tools = 0

    def add(self, fact: Fact, provider: str | None) -> None:
        self._work.append(fact)
        if self._own and not (fact.parent_is_elsewhere or self._own.parent_is_elsewhere):
            fact.parent_id = self._own.span_id
        match _kind(fact):
            case "request":
                fact.role, fact.model_call, fact.failure = "other", None, None
                self._requests.append(fact)
            case "hosted_tool":
                self._hosted_tools += 1
            case "answer" if answered := self._by_request_id.get(_part(fact).request_id):
                answered.answer = _part(fact).answer
            case "empty_response":
                self._take_request(fact)
        if fact.model_call:
            fact.model_call = call = replace(fact.model_call)
            self._by_request_id[call.request_id] = call
            if _kind(fact) == "response":
                self._complete(fact, call)
            # A name that the user gave to an address is a proxy's, if the model is one that only its maker serves.
            if provider and (find_provider(provider) or can_run_anywhere("", (call.request_model or "").lower())):
                call.provider = provider
            if self._messages and not (fact.labels and fact.labels.in_subagent):
                call.prompt, self._messages = call.prompt or self._messages, ()

    def close(self, *, is_last: bool) -> None:
        """A request with no response was cut off if the agent has gone on. Otherwise it may still be under way."""
        calls = [fact for fact in self._work if fact.model_call and not (fact.labels and fact.labels.in_subagent)]
        went_on_ns = max((fact.start_ns for fact in calls), default=0)
        is_open = False
        for request in self._requests:
            if is_last and request.end_ns >= went_on_ns:
                is_open = True
            else:
                request.role, request.model_call, request.failure = "model", _part(request), _NEVER_ANSWERED
                calls.append(request)
        if (own := self._own) and not own.parent_is_elsewhere and (is_open or any(map(_is_a_step, self._work))):
            last = max(calls, key=lambda fact: fact.end_ns, default=None)
            own.role, own.end_ns = "agent", self._work[-1].end_ns
            own.failure = last.failure if last and not is_open else None
            own.task_end = TaskEnd(is_workflow=True, is_under_way=is_open)
            own.labels = replace(own.labels or Labels(), task_id=own.span_id.hex())

    def _complete(self, fact: Fact, call: ModelCallFact) -> None:
        if self._hosted_tools:
            call.usage, self._hosted_tools = replace(call.usage, units={UNKNOWN_TOOL: self._hosted_tools}), 0
        if request := self._take_request(fact):
            call.prompt = _part(request).prompt
            fact.linked_traces = fact.linked_traces or request.linked_traces
            if request.start_ns < request.end_ns:  # the request has timed the wait that the response leaves out
                fact.call_labels = CallLabels(elapsed_ms=(fact.end_ns - request.start_ns) // 1_000_000)

    def _take_request(self, response: Fact) -> Fact | None:
        """Takes the open request nearest to the response's start, since no id ties the two together."""
        if not self._requests:
            return None
        latest = range(len(self._requests))[: -_MAX_OPEN_REQUESTS - 1 : -1]
        return self._requests.pop(min(latest, key=lambda at: abs(self._requests[at].end_ns - response.start_ns)))


def _is_a_step(fact: Fact) -> bool:
    return fact.role != "other" or bool(fact.signs)


def _kind(fact: Fact) -> RecordKind:
    assert fact.record is not None
    return fact.record.kind


def _part(fact: Fact) -> ModelCallFact:
    assert fact.record is not None
    assert fact.record.part is not None
    return fact.record.part
