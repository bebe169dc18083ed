"""Putting a coding agent's log records together: each call from its parts, and each prompt with its work.

The facts keep their ids and starts, and the result can be put together again, since an erasure stores it.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import get_args

from msgspec.structs import replace

from spanledger.ledger.facts import CallLabels, Fact, Failure, Labels, MessageRef, ModelCallFact, RecordKind, TaskEnd
from spanledger.ledger.pricing.catalogue import find_provider
from spanledger.ledger.pricing.sellers import can_run_anywhere
from spanledger.ledger.usage_arithmetic import UNKNOWN_TOOL

_ORDER_AT_ONE_TIME = {kind: index for index, kind in enumerate(get_args(RecordKind))}
_MAX_OPEN_REQUESTS = 64
_AT_ONCE_NS = 50_000_000
_NEVER_ANSWERED = Failure("Cancelled", cut_off=True)


def with_records_joined(facts: list[Fact]) -> list[Fact]:
    """Takes a trace's facts, each once. Its prompts become tasks, unless its spans say what its tasks are."""
    conversations: dict[str | None, list[Fact]] = defaultdict(list)
    joined = []
    for fact in facts:
        if fact.record and fact.session_id:
            # An application's trace may hold several. A conversation's own is one, even once an erasure has renamed it.
            conversations[fact.session_id if fact.parent_is_elsewhere else None].append(replace(fact))
        else:
            joined.append(fact)
    has_tasks = any(fact.role != "other" or fact.task_end for fact in joined)
    for records in conversations.values():
        conversation = _Conversation()
        for fact in sorted(records, key=_order_logged):
            conversation.add(fact)
        conversation.judge_open_requests()
        for prompt in () if has_tasks else conversation.prompts:
            prompt.make_task()
        joined += records
    return joined


@dataclass
class _Prompt:
    own: Fact | None
    """The records before a conversation's first prompt have none."""
    untold: tuple[MessageRef, ...] = ()
    """Its message, until a call has taken it."""
    work: list[Fact] = field(default_factory=list)
    is_under_way: bool = False

    def make_task(self) -> None:
        if (own := self.own) is None:
            return
        for fact in self.work:
            fact.parent_id = own.span_id
        if self.is_under_way or any(fact.role != "other" or fact.signs for fact in self.work):
            last = next(filter(_is_main_call, reversed(self.work)), None)
            own.role, own.end_ns = "agent", self.work[-1].end_ns
            own.failure = last.failure if last and not self.is_under_way else None
            own.task_end = TaskEnd(is_workflow=True, is_under_way=self.is_under_way)
            own.labels = replace(own.labels or Labels(), task_id=own.span_id.hex())


class _Conversation:
    """Takes records in the order in which they were logged, and changes them in place."""

    def __init__(self) -> None:
        self.prompts = [_Prompt(None)]
        self._start: Fact | None = None
        self._open_requests: list[tuple[Fact, _Prompt]] = []
        self._latest_by_request_id: dict[str | None, ModelCallFact] = {}
        self._hosted_tools = self._last_main_start_ns = 0

    def add(self, fact: Fact) -> None:
        prompt = self.prompts[-1]
        match _kind(fact):
            case "start":
                self._start = fact
                return
            case "prompt":
                self.prompts.append(_Prompt(fact, _part(fact).prompt))
                if self._start:  # as an ancestor, it stays when earlier prompts are pruned
                    fact.parent_id = self._start.span_id
                return
            case "request":
                fact.role, fact.model_call, fact.failure = "other", None, None
                self._open_requests.append((fact, prompt))
            case "hosted_tool":
                self._hosted_tools += 1
            case "response" | "empty_response" if self._open_requests:
                request, prompt = self._take_request(fact)
                _complete(fact, request)
            case "answer" if answered := self._latest_by_request_id.get(_part(fact).request_id):
                answered.answer = _part(fact).answer
        prompt.work.append(fact)
        if fact.model_call:
            self._add_call(fact, replace(fact.model_call), prompt)

    def judge_open_requests(self) -> None:
        """A request with no response was cut off if the agent has gone on. Otherwise it may still be under way."""
        for request, prompt in self._open_requests:
            has_no_task_to_keep_open = prompt.own is None and not request.parent_is_elsewhere
            if request.end_ns < self._last_main_start_ns or has_no_task_to_keep_open:
                request.role, request.model_call, request.failure = "model", _part(request), _NEVER_ANSWERED
            else:
                prompt.is_under_way = True

    def _add_call(self, fact: Fact, call: ModelCallFact, prompt: _Prompt) -> None:
        fact.model_call = self._latest_by_request_id[call.request_id] = call
        if self._hosted_tools:
            call.usage, self._hosted_tools = replace(call.usage, units={UNKNOWN_TOOL: self._hosted_tools}), 0
        provider = _part(self._start).provider if self._start else None
        # A name that the user gave to an address is a proxy's, if the model is one that only its maker serves.
        if provider and (
            find_provider(provider) or can_run_anywhere("", (call.response_model or call.request_model or "").lower())
        ):
            call.provider = provider
        if _is_main_call(fact):
            call.prompt, prompt.untold = call.prompt or prompt.untold, ()
            self._last_main_start_ns = max(self._last_main_start_ns, fact.start_ns)

    def _take_request(self, response: Fact) -> tuple[Fact, _Prompt]:
        """Takes the open request nearest to the response's start, since no id ties the two together."""
        requests, model = self._open_requests, response.model_call and response.model_call.request_model

        def distance(at: int) -> tuple[int, bool, int]:
            request = requests[at][0]
            apart_ns = abs(request.end_ns - response.start_ns)
            return apart_ns // _AT_ONCE_NS, _part(request).request_model != model, apart_ns

        return requests.pop(min(range(len(requests))[: -_MAX_OPEN_REQUESTS - 1 : -1], key=distance))


def _complete(response: Fact, request: Fact) -> None:
    if call := response.model_call:
        sent, answered_by = _part(request), call.response_model or call.request_model
        response.model_call = replace(
            call, prompt=sent.prompt, request_model=sent.request_model, response_model=answered_by
        )
    response.linked_traces = response.linked_traces or request.linked_traces
    if request.start_ns < request.end_ns:  # the request has timed a wait that the response leaves out
        response.call_labels = CallLabels(elapsed_ms=(response.end_ns - request.start_ns) // 1_000_000)


def _order_logged(fact: Fact) -> tuple[int, int, bytes]:
    """A record is logged at its end, but a prompt's end may have been moved to that of its work."""
    kind = _kind(fact)
    return fact.start_ns if kind == "prompt" else fact.end_ns, _ORDER_AT_ONE_TIME[kind], fact.span_id


def _is_main_call(fact: Fact) -> bool:
    return fact.model_call is not None and not (fact.labels and fact.labels.in_subagent)


def _kind(fact: Fact) -> RecordKind:
    assert fact.record is not None
    return fact.record.kind


def _part(fact: Fact) -> ModelCallFact:
    assert fact.record is not None
    assert fact.record.part is not None
    return fact.record.part
