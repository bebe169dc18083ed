"""What a request adds to its conversation: the turn that it continues, and the steps that its task has yet to get."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from opentelemetry.trace import Span

from spanledger.instrumentation._requests import turns
from spanledger.instrumentation._requests.parts import RequestParts
from spanledger.instrumentation._requests.tool_spans import is_asked_for, record_results
from spanledger.instrumentation._requests.turns import TaskKey, Turn, TurnIndex
from spanledger.instrumentation._shared.runtime import keep_latest
from spanledger.ledger.dialects.payloads.messages import new_positions
from spanledger.ledger.spans import NOT_SENT_BEFORE, Message, StepRole

_MAX_TOLD = 16_384
_ITEMS_OF_A_CALL = 4  # its reasoning, its text, the call and its result

_Place = tuple[int, int]
"""The index of a message in its request, and of a step in that message."""

_told: OrderedDict[int, None] = OrderedDict()
"""The messages that some span has carried, each as a digest of its task, its place and its text."""


class NewSteps:
    """Reads only the two ends of a request. The history between them has been told of, or is another task's."""

    def __init__(self, parts: RequestParts, task: TaskKey) -> None:
        self._parts, self._task, self._end = parts, task, len(parts.messages)
        # A request may end with the opening of an answer, for the model to go on with.
        while self._end and self._role_at(self._end - 1) == "ai":
            self._end -= 1
        self._head, self._tail = new_positions(self._end, self._role_at)
        self._system = [*parts.system_text(), *(one for index in range(self._head) for one in parts.message(index))]
        self.opening = hash(tuple(one.text for one in self._system))
        self._latest = self._messages_at(range(self._tail, self._end))
        self._results = [one for one in self._latest.values() if one.role == "tool"]
        self.before = self._turn_before()
        self.messages: list[Message] = []
        self._marks: list[int] = []

    @property
    def last_digest(self) -> Hashable:
        """The key under which the next request looks for this one."""
        return self._digest_at(self._end - 1)

    @property
    def system_messages(self) -> int:
        return self._head

    @property
    def has_only_results(self) -> bool:
        return all(one.role == "tool" for one in self._latest.values())

    @property
    def read_messages(self) -> list[Message]:
        return [*self._system, *self._latest.values()]

    def tell(self, span: Span, sent_ns: int) -> None:
        """Makes the tools' spans, and puts in `messages` whatever else the task has not been told."""
        before, awaited, in_spans = self.before, [], []
        if before and before.open_asks:
            self._latest = self._earlier_results(before) | self._latest
            awaited = [one for one in self._latest.values() if one.role == "tool" and is_asked_for(before, one)]
        marks = [hash((self._task, one.text)) for one in self._system]
        marks += [hash((self._task, one.text, self._anchor_of(at, one))) for at, one in self._latest.items()]
        if before and awaited:
            in_spans = record_results(before, awaited, self._task, span, sent_ns)
        is_new = dict.fromkeys(map(id, awaited), True) | dict.fromkeys(map(id, in_spans), False)
        for mark, message in zip(marks, self.read_messages, strict=True):
            if is_new.get(id(message), mark not in _told) and (message.text or message.role == "tool"):
                message.position = NOT_SENT_BEFORE
                self.messages.append(message)
                self._marks.append(mark)
            keep_latest(_told, mark, None, _MAX_TOLD)

    def take_back(self) -> None:
        """Leave the messages to the next request that has them."""
        for mark in self._marks:
            _told.pop(mark, None)
        self.messages, self._marks = [], []

    def _anchor_of(self, place: _Place, message: Message) -> Hashable:
        """What tells a message that is said again from one that is sent again, as on a retry."""
        if message.role == "tool":
            return place, message.tool_call_id, self._parts.continues
        if self.before:
            return place, self.before.began_ns
        return (
            place,
            self._parts.continues,
            self.opening if place[0] == self._head else None,
        )  # two agents, one question

    def _turn_before(self) -> Turn | None:
        if continued := self._parts.continues:
            return next(iter(turns.answered.find(continued)), None)
        answer_at = self._tail
        while answer_at and self._role_at(answer_at - 1) == "ai":
            answer_at -= 1
        if answer_at == self._tail:
            return None

        # The application may have put a message of its own, in the model's role, after the results.
        last = self._results[-1] if self._results else self._parts.message(max(answer_at - 1, 0))[-1]

        def waiting(index: TurnIndex, key: Hashable, task: TaskKey | None = None) -> list[Turn]:
            found = index.find(key, task, only_waiting=True) if last.role == "tool" else ()
            return [turn for turn in found if is_asked_for(turn, last)]

        def fit_of(turn: Turn) -> tuple[bool, ...]:
            return not turn.is_continued, turn.message_count == answer_at, turn.opening == self.opening

        # Ids and short messages recur in other tasks, so a turn of those must also fit in another way.
        found = (
            waiting(turns.asking, last.tool_call_id, self._task)
            or waiting(turns.answered, digest := self._digest_at(answer_at - 1), self._task)
            or (waiting(turns.asking, last.name, self._task) if self._results else [])
            or turns.answered.find(digest, self._task)
            or turns.asking.find(last.tool_call_id, self._task)
            or (waiting(turns.asking, last.tool_call_id) if self._results else [])
            or waiting(turns.answered, digest)
            or [one for one in turns.answered.find(digest) if one.message_count == answer_at]
            or (waiting(turns.asking, last.name) if self._results else [])
        )
        return max(found, key=fit_of, default=None)

    def _earlier_results(self, before: Turn) -> dict[_Place, Message]:
        """The results of parallel calls, where the application puts each call and its result in turn."""
        missing = len(before.open_asks) - len(self._results)
        is_resent = self._results and before.message_count < self._tail and not self._parts.continues
        known = before.message_count if is_resent else 0
        indexes = range(max(known, self._tail - _ITEMS_OF_A_CALL * (missing + 1)), self._tail) if missing > 0 else ()
        found = [(at, one) for at, one in self._messages_at(indexes).items() if one.role == "tool"]
        return dict([(at, one) for at, one in found if is_asked_for(before, one)][-missing:])

    def _messages_at(self, indexes: Iterable[int]) -> dict[_Place, Message]:
        return {(index, at): one for index in indexes for at, one in enumerate(self._parts.message(index))}

    def _role_at(self, index: int) -> StepRole:
        return self._parts.message(index)[-1].role

    def _digest_at(self, index: int) -> Hashable:
        """A digest of a message's text and not of its JSON, in which applications move their cache markers."""
        return hash(tuple(one.text for one in self._parts.message(index))) if index >= 0 else 0


def forget_steps() -> None:
    _told.clear()
