"""Whose each step of a task is, and what made each agent's context grow."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from spanledger.ledger.accounting.calls.call import DEFAULT_AGENT
from spanledger.ledger.models import ContextGrowth, StepOwner
from spanledger.ledger.store import CallRecord, StepRecord


class _Conversation(NamedTuple):
    """An agent's name does not tell two of its runs apart, and a thread does not tell it from its side calls."""

    agent: str
    thread: int | None = None
    inside_tool: str | None = None


def _conversation_of(call: CallRecord) -> _Conversation:
    return _Conversation(call.agent or DEFAULT_AGENT, call.thread, None if call.is_tool else call.tool)


class StepReader:
    def __init__(self, steps: Sequence[StepRecord], calls: Sequence[CallRecord]) -> None:
        self._steps = steps
        self._calls: dict[int | None, CallRecord] = {call.call_index: call for call in calls}
        self._requests = [
            call for call in calls if not call.is_tool and call.status != "clone" and call.call_kind != "embedding"
        ]
        self._conversations = dict(self._sorted_into_conversations())

    def owners(self) -> dict[int, StepOwner]:
        speakers = {_conversation_of(call).agent for call in self._requests}
        owners = {}
        for step, call in self._with_calls():
            agent, _, inside_tool = self._conversations[step.step_index]
            # A tool that is filed under a name with no model calls, such as "subagent", is its reader's.
            if call and call.agent in speakers:
                agent = call.agent
            owners[step.step_index] = StepOwner(agent=agent, inside_tool=inside_tool, call_index=step.call_index)
        return owners

    def growth(self, chars: Mapping[int, int]) -> dict[int, ContextGrowth]:
        """What each model step added to its conversation. `chars` has the steps' lengths, where they are known."""
        messages: dict[_Conversation, list[int]] = defaultdict(list)
        last: dict[tuple[_Conversation, str | None], StepRecord] = {}
        found = {}
        for step, call in self._with_calls():
            conversation = self._conversations[step.step_index]
            if step.role != "ai":
                messages[conversation].append(step.step_index)
            elif call and call.call_kind != "argument_fallback":
                # Another model counts tokens in its own way, and may be making an unnamed side call.
                key = conversation, step.model_name
                before, sent = last.get(key), messages[conversation]
                new = sent[bisect_right(sent, before.step_index) :] if before else sent
                found[step.step_index] = _growth(step, before, new, chars)
                if call.status == "answered":  # otherwise the next attempt sends the same
                    last[key] = step
        return found

    def _with_calls(self) -> Iterator[tuple[StepRecord, CallRecord | None]]:
        return ((step, self._calls.get(step.call_index)) for step in self._steps)

    def _sorted_into_conversations(self) -> Iterator[tuple[int, _Conversation]]:
        last_requests = {_conversation_of(call): call.call_index for call in self._requests}
        continued: dict[_Conversation, _Conversation] = {}
        latest: dict[tuple[object, ...], _Conversation] = {}
        reached, awaiting = -1, None
        for step, call in self._with_calls():
            own = _conversation_of(call) if call else self._next_requester(reached)
            likenesses = (("both", own.agent, own.thread), ("thread", own.thread), ("agent", own.agent))
            if call and call.is_tool:
                # Producers label tools loosely, so a result goes to the latest request that is most like it.
                own = awaiting = next((latest[one] for one in likenesses if one in latest), own)
            else:
                # Some producers give each request a thread. It then takes up the results that no other will read.
                is_unread = awaiting is not None and last_requests.get(awaiting, -1) < reached
                if call and awaiting and is_unread and awaiting._replace(thread=own.thread) == own:
                    continued.setdefault(own, continued.get(awaiting, awaiting))
                continued.setdefault(own, own)
                if call and call.call_kind != "argument_fallback":
                    latest |= dict.fromkeys(likenesses, own)
                    awaiting = None
            reached = call.call_index if call else reached
            yield step.step_index, continued.get(own, own)

    def _next_requester(self, call_index: int) -> _Conversation:
        """A message without a call came with the first request after the last call."""
        at = bisect_right(self._requests, call_index, key=attrgetter("call_index"))
        return _conversation_of(self._requests[at]) if at < len(self._requests) else _Conversation(DEFAULT_AGENT)


def _growth(step: StepRecord, before: StepRecord | None, new: list[int], chars: Mapping[int, int]) -> ContextGrowth:
    longest = max(new, key=lambda index: chars.get(index, 0), default=None)
    # An input of 0 is that of a refused or replayed call, and says nothing of its size.
    if not (before and before.input_tokens and step.input_tokens):
        return ContextGrowth(since_step=None, added_tokens=None, source_step=longest)
    added = step.input_tokens - before.input_tokens
    own_answer = (before.output_tokens or 0) - (before.reasoning_tokens or 0)
    source = None if added <= 0 else before.step_index if 2 * own_answer > added else longest
    return ContextGrowth(since_step=before.step_index, added_tokens=added, source_step=source)
