"""A span's messages and error, which are kept off the span itself because exporters would see them there.

Both reach a ledger in this process by a side channel. An error's message has two forms, whole and without the values in
it. To tell which values an error repeats, each task remembers its text until it ends, in memory only.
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
from spanledger.ledger.privacy.error_text import MAX_READ_CHARS, MAX_TEXT_CHARS, NearbyText, without_values
from spanledger.ledger.spans import Content, ErrorMessage
from spanledger.ledger.text import free_text

_MAX_VALUES = 500
_MAX_REDACTED = 32
_MAX_ERRORS_WAITING = 1_000  # there may be no processor of ours to take them
_MAX_FRAMES = 100

_ON_SPAN = "_spanledger_text"
_SEPARATORS = " \n'\":="
_FORMAT_FIELD = re.compile(r"\{[^{}]*\}|%[-\d.]*[sdrf]")

content_by_span_id: dict[int, Content] = {}
"""The messages of each span that is ending just now."""

error_by_span_id: OrderedDict[int, ErrorMessage] = OrderedDict()
"""The error of each span, until that span has ended."""

_last_redacted = ("", "")


class TaskText:
    """The prompts, answers, and tools' inputs and results of one task, or of a trace outside any task."""

    def __init__(self, *, is_complete: bool) -> None:
        self.is_complete = is_complete
        """True while no other text is in play, so that a word which is not here repeats nothing."""
        self._texts: dict[str, None] = {}
        self._chars = 0
        self._has_tasks = False
        self._histories: set[int] = set()
        self._redacted: OrderedDict[str, str] = OrderedDict()

    def for_a_task(self) -> "TaskText":
        """A new store for a task within this one, so that a batch under one span does not pile up its text.

        Neither store then knows the other's text.
        """
        self._has_tasks = True
        return TaskText(is_complete=self.is_complete and not self._texts)

    def remember(self, *values: object) -> None:
        """Note the text in these values.

        Lists are read from the end, so that a long history keeps its latest messages.
        """
        pending = list(values)
        for _ in range(_MAX_VALUES):
            if not pending:
                return
            value = pending.pop()
            if isinstance(value, str | int | float):
                self._add(str(value))
            elif value is not None:
                pending += self._parts_of(value)
        self.is_complete = False

    def remember_history(self, messages: Sequence[Any]) -> None:
        """Note a conversation's history only once. An agent resends it at each step, and each call adds what is new."""
        opening = hash(tuple(str(message.content) for message in messages[:2]))
        if opening not in self._histories:
            self._histories.add(opening)
            self.remember(messages)

    def _parts_of(self, value: Any) -> Iterable[object]:
        if isinstance(value, list | tuple):
            return value[-_MAX_VALUES:]
        if isinstance(value, Mapping):
            return islice(value.values(), _MAX_VALUES)
        if hasattr(type(value), "model_fields") or (is_dataclass(value) and hasattr(value, "__dict__")):
            fields = vars(value)
            return [fields["content"], fields.get("tool_calls")] if "additional_kwargs" in fields else fields.values()
        self.is_complete = False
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
        self.is_complete, self._texts, self._chars, self._histories = False, {}, 0, set()

    def without_values(self, message: str, error: BaseException | None) -> str:
        """The message without its values. It is redacted once, where it is raised, since outer spans know no more."""
        global _last_redacted
        if (kept := self._redacted.get(message)) is None:
            last_message, kept = _last_redacted
            is_complete = self.is_complete and not self._has_tasks
            if is_complete or message != last_message:  # it may come from an inner task, whose text is not here
                around = NearbyText(list(self._texts), is_whole=is_complete, earlier=list(self._redacted.values()))
                kept = without_values(message, around, written=_written_in_code(message, error))
            keep_latest(self._redacted, message, kept, _MAX_REDACTED)
        _last_redacted = message, kept
        return kept


def task_text_of(span: Span) -> TaskText:
    return getattr(span, _ON_SPAN, None) or TaskText(is_complete=False)


def attach_task_text(span: Span, text: TaskText) -> None:
    """The spans themselves hold the text, so that it cannot outlive a trace that never ends."""
    setattr(span, _ON_SPAN, text)


def error_message_of(error: BaseException | str, text: TaskText, *, kind: str | None = None) -> ErrorMessage:
    """Both forms of an error's message. `kind` names the error's type where only its message is at hand."""
    whole = ""
    with suppress(Exception):
        whole = masked(free_text(str(error)) or "")
    if not whole or (kind or type(error).__name__) == "BudgetExceeded":  # we wrote that message
        return ErrorMessage(whole, whole)
    with contain_faults("taking the values out of an error"):
        raised = error if isinstance(error, BaseException) else sys.exception()
        return ErrorMessage(whole, text.without_values(whole, raised))
    return ErrorMessage(whole, "")


def pass_error_to_ledger(span: Span, message: ErrorMessage) -> None:
    keep_latest(error_by_span_id, span.get_span_context().span_id, message, _MAX_ERRORS_WAITING)


@contextmanager
def passing_content_to_ledger(span: Span, content: Content | None) -> Iterator[None]:
    """Offer `content` to the ledger's processor. End the span inside this block."""
    span_id = span.get_span_context().span_id
    if content is not None:
        content_by_span_id[span_id] = content
        remember_text(span, content)
    try:
        yield
    finally:
        content_by_span_id.pop(span_id, None)


def remember_text(span: Span, content: Content) -> None:
    """Note a call's text, so that an error of the same task does not repeat it."""
    with contain_faults("noting a call's text"):
        messages = (*content.prompt, content.result) if content.result else content.prompt
        task_text_of(span).remember(*((one.text, [call.arguments for call in one.tool_calls]) for one in messages))


def _written_in_code(message: str, error: BaseException | None) -> list[str]:
    """The pieces of the message that are string constants of one function on the way to the error."""
    raised_in = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1] if error else []
    frames = raised_in or (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    found = []
    for code in dict.fromkeys(frame.f_code for frame in islice(frames, _MAX_FRAMES)):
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
            is_wording = piece == message or (piece != piece.strip(_SEPARATORS) and len(piece.strip(_SEPARATORS)) > 1)
            if (is_wording or (" " in piece and message.startswith(piece))) and piece in message:
                yield piece
