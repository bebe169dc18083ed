"""An error's message in its two forms: whole, and without the values in it.

To tell what an error repeats, each task remembers its text until it ends, in memory only.
"""

import re
import sys
import traceback
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from itertools import islice
from types import CodeType
from typing import Any

from opentelemetry.trace import Span

from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import keep_latest
from spanledger.ledger.privacy.credentials import masked
from spanledger.ledger.privacy.error_text import MAX_READ_CHARS, MAX_TEXT_CHARS, Surroundings, without_values
from spanledger.ledger.spans import Content, ErrorMessage
from spanledger.ledger.text import note

# JOINED An error's message in its two forms: whole, and without the values in it.
# JOINED
# JOINED To tell what an error repeats, each task remembers its text until it ends, in memory only.


MAX_VALUES = 500
MAX_JUDGED = 32
MAX_FRAMES = 100

_ON_SPAN = "_spanledger_text"
_JOINTS = " \n'\":="
_FORMAT_FIELD = re.compile(r"\{[^{}]*\}|%[-\d.]*[sdrf]")


class TextInPlay:
    """The prompts, answers, and tools' inputs and results of one task, or of a trace outside any task."""

    def __init__(self, *, is_whole: bool) -> None:
        self.is_whole = is_whole
        self._texts: dict[str, None] = {}
        self._chars = 0
        self._has_tasks = False
        self._histories: set[int] = set()
        self._judged: OrderedDict[str, str] = OrderedDict()

    def for_a_task(self) -> "TextInPlay":
        """A task's text is its own, so that a batch under one span does not pile up. Neither then knows all."""
        self._has_tasks = True
        return TextInPlay(is_whole=self.is_whole and not self._texts)

    def remember(self, *values: object) -> None:
        """The last items of a list come first, so that of a long history the latest are known."""
        pending = list(values)
        for _ in range(MAX_VALUES):
            if not pending:
                return
            value = pending.pop()
            if isinstance(value, str | int | float):
                self._add(str(value))
            elif value is not None:
                pending += self._parts_of(value)
        self.is_whole = False

    def remember_history(self, messages: Sequence[Any]) -> None:
        """An agent sends its history again at each step. Once is enough, since each call adds what is new."""
        opening = hash(tuple(str(message.content) for message in messages[:2]))
        if opening not in self._histories:
            self._histories.add(opening)
            self.remember(messages)

    def _parts_of(self, value: Any) -> Iterable[object]:
        if isinstance(value, list | tuple):
            return value[-MAX_VALUES:]
        if isinstance(value, Mapping):
            return islice(value.values(), MAX_VALUES)
        if hasattr(type(value), "model_fields") or (is_dataclass(value) and hasattr(value, "__dict__")):
            fields = vars(value)
            return [fields["content"], fields.get("tool_calls")] if "additional_kwargs" in fields else fields.values()
        self.is_whole = False
        return ()

    def _add(self, text: str) -> None:
        if text in self._texts:
            return
        if self._chars + len(text) > MAX_TEXT_CHARS // 2:
            self.forget()
            text = text[: MAX_TEXT_CHARS // 4]
        self._texts[text] = None
        self._chars += len(text) + 1

    def forget(self) -> None:
        self.is_whole, self._texts, self._chars, self._histories = False, {}, 0, set()

    def without_values(self, message: str, error: BaseException | None) -> str:
        """An error is judged once, where it is raised. Those around that span would know no more."""
        global _last_judged
        if (kept := self._judged.get(message)) is None:
            last_message, kept = _last_judged
            is_whole = self.is_whole and not self._has_tasks
            if is_whole or message != last_message:  # it may come from an inner task, whose text is not here
                around = Surroundings(list(self._texts), is_whole=is_whole, earlier=list(self._judged.values()))
                kept = without_values(message, around, written=_written_in_code(message, error))
            keep_latest(self._judged, message, kept, MAX_JUDGED)
        _last_judged = message, kept
        return kept


_last_judged = ("", "")


def text_in_play(span: Span) -> TextInPlay:
    return getattr(span, _ON_SPAN, None) or TextInPlay(is_whole=False)


def share_text(span: Span, text: TextInPlay) -> None:
    """It is held by the spans themselves, so it cannot outlive a trace that never ends."""
    setattr(span, _ON_SPAN, text)


def message_of(error: BaseException | str, text: TextInPlay, *, kind: str | None = None) -> ErrorMessage:
    """`kind` is the name of the error's type, where only its message is at hand."""
    whole = ""
    with suppress(Exception):
        whole = masked(note(str(error)) or "")
    if not whole or (kind or type(error).__name__) == "BudgetExceeded":  # whose words are our own
        return ErrorMessage(whole, whole)
    with contain_faults("taking the values out of an error"):
        raised = error if isinstance(error, BaseException) else sys.exception()
        return ErrorMessage(whole, text.without_values(whole, raised))
    return ErrorMessage(whole, "")


def _written_in_code(message: str, error: BaseException | None) -> list[str]:
    """The pieces of the message that are string constants of one function on the way to the error."""
    raised_in = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1] if error else []
    frames = raised_in or (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    found = []
    for code in dict.fromkeys(frame.f_code for frame in islice(frames, MAX_FRAMES)):
        pieces = list(_pieces_in(code, message[:MAX_READ_CHARS]))
        # Further from the error, one word in the middle of the message is chance.
        is_nearest = bool(raised_in) and code is raised_in[0].f_code
        if is_nearest or len(" ".join(pieces).split()) > 1 or message.startswith(tuple(pieces)):
            found.append(pieces)
    return max(found, key=lambda pieces: len("".join(pieces)), default=[])


def _pieces_in(code: CodeType, message: str) -> Iterator[str]:
    for constant in code.co_consts:
        for piece in _FORMAT_FIELD.split(constant) if isinstance(constant, str) and len(constant) < 500 else ():
            # A constant in the middle of a message with nothing to join it is a value that was put there.
            is_wording = piece == message or (piece != piece.strip(_JOINTS) and len(piece.strip(_JOINTS)) > 1)
            if (is_wording or (" " in piece and message.startswith(piece))) and piece in message:
                yield piece


# JOINED Messages that reach the ledger without being on the span, where exporters would see them.


MAX_ERRORS_WAITING = 1_000  # there may be no processor of ours to take them

content_by_span_id: dict[int, Content] = {}
"""Only while that span is ending."""
error_by_span_id: OrderedDict[int, ErrorMessage] = OrderedDict()
"""Until that span has ended."""


def error_for_ledger(span: Span, message: ErrorMessage) -> None:
    keep_latest(error_by_span_id, span.get_span_context().span_id, message, MAX_ERRORS_WAITING)


@contextmanager
def content_for_ledger(span: Span, content: Content | None) -> Iterator[None]:
    """End the span inside this."""
    span_id = span.get_span_context().span_id
    if content is not None:
        content_by_span_id[span_id] = content
        remember_text(span, content)
    try:
        yield
    finally:
        content_by_span_id.pop(span_id, None)


def remember_text(span: Span, content: Content) -> None:
    """So that an error of the same task does not repeat it."""
    with contain_faults("noting a call's text"):
        messages = (*content.prompt, content.result) if content.result else content.prompt
        text_in_play(span).remember(*((one.text, [call.arguments for call in one.tool_calls]) for one in messages))
