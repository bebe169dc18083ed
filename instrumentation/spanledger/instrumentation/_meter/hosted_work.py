"""Work that a seller runs, such as a hosted agent's session. Many answers tell of it, and may repeat each other.

They state the usage of single steps, and running totals. The process remembers what it has counted of the work that it
submitted, and counts only what is new. No answer states all that is billed, so the submission keeps its gap.
"""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spanledger.instrumentation._meter.answered_calls import call_from_request
from spanledger.instrumentation._meter.answers import AnswerBuilder
from spanledger.instrumentation._meter.endpoints import ModelRequest
from spanledger.instrumentation._shared.runtime import keep_latest
from spanledger.ledger.dialects.payloads.responses import read_response
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, mappings
from spanledger.ledger.facts import ModelCallFact, Usage
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import sum_usage, usage_by_field

_MAX_WORKS = 2_048
_MAX_STEPS = 10_000
_ENDED = ("completed", "failed", "cancelled", "canceled")


class _Statement(NamedTuple):
    """A usage object: of one step, or without a `step` the total so far."""

    usage: Any
    step: object = None
    model: object = None
    is_one_request: bool = False


@dataclass
class _Work:
    submitter: Context | None = None
    """The context of the latest submission, whose task and budgets pay. None if the meter is not to count it."""
    began_here: bool = False
    """If False, totals and lists include earlier steps, which another process or a `model_call` may have counted."""
    model: str | None = None
    tier: str | None = None
    region: str | None = None
    has_other_models: bool = False
    steps: set[object] = field(default_factory=set)
    of_steps: Usage = field(default_factory=Usage)
    counted: Usage = field(default_factory=Usage)
    lock: threading.RLock = field(default_factory=threading.RLock)  # the garbage collector may end a stream within it

    def news_in(self, usage: Usage, step: object) -> Usage | None:
        """What this adds to the usage so far. Steps and totals tell of the same tokens, so the larger counts."""
        with self.lock:
            if step is not None:
                if step in self.steps or len(self.steps) >= _MAX_STEPS:
                    return None
                self.steps.add(step)
                usage = self.of_steps = sum_usage([self.of_steps, usage])
            news = _beyond(usage, self.counted)
            if not (news.input or news.output or news.units):
                return None
            self.counted = sum_usage([self.counted, news])
            return news


_submitted: OrderedDict[str, _Work] = OrderedDict()
_only_read: OrderedDict[str, _Work] = OrderedDict()
"""Work whose terms are kept in case this process resumes it. It is apart, so that reads push out no submitted work."""


class HostedWorkAnswer(AnswerBuilder):
    """Hands each new piece of usage to `record` as a call of its own. The answer itself is no call."""

    may_matter = re.compile(rb'usage"\s*:\s*\{|[mM]odel"').search
    bulk_fields = ()

    def __init__(self, request: ModelRequest, record: Callable[[ModelCallFact], None], *, is_enclosed: bool) -> None:
        """A submission `is_enclosed` if a model span lies above it, which then reports the work's usage itself."""
        super().__init__()
        self._request, self._record, self._id = request, record, request.work_id
        self._work = None
        if request.job:
            self._work = work = _work_with(self._id) if self._id else _Work(began_here=True, model=request.model)
            work.submitter = None if is_enclosed else copy_context()
            if is_enclosed:
                work.began_here, work.of_steps = False, work.counted
            if self._id:
                keep_latest(_submitted, self._id, work, _MAX_WORKS)

    def take_whole(self, body: dict[str, Any], *, is_intact: bool) -> None:
        self.is_finished = True
        for one in mappings(body.get("data")) or [body]:
            self._take(one, is_live=False)

    def take_oversized_event(self, fields: dict[str, Any]) -> None:
        pass

    def take_event(self, event: Any) -> None:
        self._take(mapping(event), is_live=True)

    def _take(self, event: Mapping[str, Any], *, is_live: bool) -> None:
        about = mapping(event.get("session")) or event
        own_id = label(about.get("id"))
        if self._work and own_id and not self._id:
            self._id = own_id
            keep_latest(_submitted, own_id, self._work, _MAX_WORKS)
        work_id = self._id or own_id  # each item of a list is a work of its own
        work = self._work or _work_with(work_id or "")
        if is_the_work := own_id == work_id:
            _note_terms(work, about)
        for raw, step, model, is_one_request in _statements_in(event, is_the_work=is_the_work):
            if not (raw and (work.began_here or (step and is_live))):
                continue
            reply = read_response({"usage": raw}, NumberReader())
            if (usage := work.news_in(reply.usage, step)) and (submitter := work.submitter):
                call = call_from_request(self._request)
                call.usage, call.fetched, call.adds_up_requests = usage, False, not is_one_request
                call.service_tier, call.region = reply.service_tier or work.tier, work.region
                is_the_agents = not work.has_other_models or (step and not self._request.is_of_a_thread)
                call.request_model = label(model) or (work.model if is_the_agents else None)
                submitter.copy().run(self._record, call)


def _work_with(work_id: str) -> _Work:
    if (work := _submitted.get(work_id)) is None:
        keep_latest(_only_read, work_id, work := _only_read.get(work_id) or _Work(), _MAX_WORKS)
    return work


def _note_terms(work: _Work, about: Mapping[str, Any]) -> None:
    agent = mapping(about.get("agent"))
    stated = agent.get("model") or about.get("model")
    for trace in mapping(about.get("trace")).values():  # Bedrock names the model just before each of its calls
        stated = dig(trace, "modelInvocationInput", "foundationModel") or stated
    work.model = label(mapping(stated).get("id") or stated) or work.model
    if agent:
        work.tier = "fast" if dig(stated, "speed") == "fast" else label(agent.get("service_tier"))
        work.region = label(dig(stated, "inference_geo"))
    work.has_other_models |= bool(agent.get("multiagent") or dig(agent, "multi_agent", "enabled"))


def _statements_in(event: Mapping[str, Any], *, is_the_work: bool) -> Iterator[_Statement]:
    turn = mapping(event.get("turn")) or (event if event.get("object") == "agent.session.turn" else {})
    if turn:  # OpenAI's. A subagent's model is not named, so its turns are left to the session's total
        if turn.get("status") in _ENDED and not turn.get("subagent_id"):
            yield _Statement(turn.get("usage") or event.get("usage"), label(turn.get("id")))
    elif event.get("type") == "span.model_request_end":
        yield _Statement(event.get("model_usage"), label(event.get("id")), is_one_request=True)
    elif event.get("object") == "eval.run":
        for index, one in enumerate(mappings(event.get("per_model_usage")) if event.get("status") in _ENDED else ()):
            yield _Statement({**one, "prompt_tokens_details": one}, f"model {index}", one.get("model_name"))
    elif "metrics" in event:  # AgentCore's harness passes on the last event of each model's stream
        yield _Statement(event.get("usage"), object(), is_one_request=True)
    elif is_the_work or event.get("type") == "session.usage":
        yield _Statement((mapping(event.get("session")) or event).get("usage"))
    for trace in mapping(event.get("trace")).values():  # Bedrock's agents, whose one stream repeats nothing
        yield _Statement(dig(trace, "modelInvocationOutput", "metadata", "usage"), object(), is_one_request=True)


def _beyond(usage: Usage, counted: Usage) -> Usage:
    def more(name: str) -> int | None:
        count = getattr(usage, name)
        return count and max(count - (getattr(counted, name) or 0), 0)

    news, known = usage_by_field(more), counted.units or {}
    units = {unit: count - known.get(unit, 0) for unit, count in (usage.units or {}).items()}
    news.units = {unit: count for unit, count in units.items() if count > 0} or None
    return news
