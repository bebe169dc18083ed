"""A task's messages in order, each once, from calls that arrive in time order."""

from copy import copy
from typing import Self

from msgspec import Struct

from spanledger.ledger.accounting.calls.call import CountedCall, with_roles_left_out
from spanledger.ledger.facts import MessageRef
from spanledger.ledger.spans import NOT_SENT_BEFORE

_KEPT_TOOLS = 64  # agents that run side by side in one task collect their results in any order


class SettledStep(Struct, gc=False):
    role: str
    trace_id: bytes
    digest: int | None
    call_index: int | None = None
    name: str | None = None
    tool_call_id: str | None = None
    chars: int | None = None
    inferred_in: int | None = None
    """The thread of a tool call that the meter inferred."""


class Transcript:
    def __init__(self) -> None:
        self.steps: list[SettledStep] = []
        self.first_index = 0
        self._seen: set[tuple[int | None, int, str | None]] = set()
        self._recent_tools: list[SettledStep] = []
        """The tool steps that may yet change. A tool's span may lack its result, which the next request holds."""
        self._requested: tuple[tuple[str | None, str | None], ...] = ()

    def forget_steps(self) -> None:
        """Drops the steps that have been written and can no longer change."""
        changeable = {id(step) for step in self._recent_tools}
        final = next((at for at, step in enumerate(self.steps) if id(step) in changeable), len(self.steps))
        self.first_index += final
        del self.steps[:final]

    def copied(self) -> Self:
        other = copy(self)
        copies = {id(step): copy(step) for step in self._recent_tools}
        other.steps = [copies.get(id(step), step) for step in self.steps]
        other._recent_tools, other._seen = list(copies.values()), set(self._seen)
        return other

    def add(self, call: CountedCall, call_index: int) -> None:
        if call.tool_call:
            result = call.tool_call.result
            step = SettledStep(
                "tool",
                call.result_trace,
                result.digest if result else None,
                call_index,
                call.tool_call.name,
                call.tool_call.call_id,
                result.chars if result else None,
                call.tool_call.thread if call.tool_call.inferred else None,
            )
            self.steps.append(step)
            self._recent_tools.append(step)
        elif call.model_call and not call.model_call.embedding:
            self._add_prompt(call, _prompt_of(call, call.model_call.prompt))
            if (thread := call.model_call.thread) and not call.failure:  # no later request has news of its tools
                self._recent_tools = [step for step in self._recent_tools if step.inferred_in != thread]
            self._requested = call.model_call.asked_for_tools or self._requested
            answer = call.model_call.answer
            if call.failure is None or answer or call.usage.input is not None:
                digest, chars = (answer.digest, answer.chars) if answer else (None, None)
                self.steps.append(SettledStep("ai", call.result_trace, digest, call_index, chars=chars))

    def _add_prompt(self, call: CountedCall, prompt: tuple[MessageRef, ...]) -> None:
        results = []
        for message in prompt:
            if self._is_told_already(message):
                continue
            if message.role == "tool":
                results.append(message)
            else:
                if results:
                    self._add_results(call, results)
                    results = []
                self.steps.append(SettledStep(message.role, call.prompt_trace, message.digest, chars=message.chars))
        if results:
            self._add_results(call, results)
        del self._recent_tools[:-_KEPT_TOOLS]

    def _is_told_already(self, message: MessageRef) -> bool:
        if message.position == NOT_SENT_BEFORE:
            return False
        key = (message.digest, message.position, message.tool_call_id)
        is_seen = key in self._seen
        self._seen.add(key)
        return is_seen or (message.digest is None and message.role != "tool")

    def _add_results(self, call: CountedCall, results: list[MessageRef]) -> None:
        """Completes each tool's step with its result in a request. Where tools have no spans, that is the step."""
        unclaimed = self._recent_tools
        for message in results:
            if not (call_id := message.tool_call_id):
                step = _likeliest_step(message, unclaimed)
            elif same_id := [one for one in reversed(unclaimed) if one.tool_call_id == call_id]:
                step = _likeliest_step(message, same_id) or same_id[0]
            else:
                step = _likeliest_step(message, [one for one in unclaimed if not one.tool_call_id])
            if step is None:
                name = message.name or dict(self._requested).get(message.tool_call_id)
                self.steps.append(
                    SettledStep(
                        "tool", call.prompt_trace, message.digest, None, name, message.tool_call_id, message.chars
                    )
                )
                continue
            unclaimed = [one for one in unclaimed if one is not step]
            step.tool_call_id = step.tool_call_id or message.tool_call_id
            if step.digest is None:
                step.trace_id, step.digest, step.chars = call.prompt_trace, message.digest, message.chars or step.chars
        self._recent_tools = unclaimed


def _prompt_of(call: CountedCall, own: tuple[MessageRef, ...]) -> tuple[MessageRef, ...]:
    """A span around several requests has their prompt too. The meter's then adds only what that lacks."""
    outer = call.place.model_span if call.is_further_request else None
    if outer and outer.model_call and outer.model_call.prompt and own and own[0].position == NOT_SENT_BEFORE:
        return with_roles_left_out(outer.model_call.prompt, own)
    return own


def _likeliest_step(message: MessageRef, steps: list[SettledStep]) -> SettledStep | None:
    named = [step for step in steps if message.name in (None, step.name)]
    return next((step for step in named if step.digest == message.digest), named[0] if named else None)
