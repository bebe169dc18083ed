"""How much of a prompt an earlier one shares: as it was sent, and if small changes are overlooked.

A small change is a time, an id, an order, a setting or a few words. All else that differs is new content or a
compaction, and ends the overlap.
"""

from itertools import compress, count, islice
from operator import ne
from typing import NamedTuple

from spanledger.instrumentation._requests.caching.edits import (
    Edit,
    common_start,
    edits_between,
    is_one_value,
    is_reordering,
    value_at,
)
from spanledger.instrumentation._requests.caching.prompts import (
    FIRST_MESSAGE,
    SETTINGS,
    TOOLS,
    Position,
    Prompt,
    Segment,
)
from spanledger.ledger.reviews import ChangeCause, Looks

_SMALL_CHARS = 600
_SMALL_SHARE = 0.1
"""Within a conversation, a change is also small if it is this share of the request."""
_COMPACTED_CHARS = 100
"""History that loses more than this was shortened on purpose."""
_KEPT_SHARE_OF_TOOLS = 2 / 3
_LAST_MESSAGES = 3
"""A reminder is put into one of a request's last messages, and taken out of the next request."""
_MAX_SEGMENTS_DECODED = 64
_BY_THE_MODEL = ("assistant", "model", "function_call", "reasoning")
_BY_THE_APPLICATION = ("user", "system", "developer")


class Difference(NamedTuple):
    """A small change."""

    at: Position
    cause: ChangeCause
    looks_like: Looks | None = None
    chars: int = 0
    """The new text, which would be paid for wherever it stood."""
    growth: int = 0
    value_start: int = 0
    """Where in its segment the changed value begins, which may be before the first character that differs."""
    setting: str | None = None


class Overlap:
    def __init__(self, old: Prompt, new: Prompt, *, is_known_to_continue: bool) -> None:
        self._old, self._new = old, new
        self.continues = is_known_to_continue or self._has_an_answer_to_old()
        self.differences: list[Difference] = []
        self.is_whole = False
        """True if all of the old prompt is in the new one, but for small changes."""
        self.end = self._walk(is_known_to_continue)

    @property
    def has_the_opening(self) -> bool:
        return self.end >= Position(self._new.opening_end)

    def in_new(self, position: Position) -> Position | None:
        """Where a position of the old prompt lies in the new one, or None if the overlap ends before it."""
        index, offset = position
        if offset:
            for one in self.differences:
                offset += one.growth if one.at.segment == index and one.at.offset < offset else 0
        if self.is_whole:
            return min(Position(index, offset), self.end)
        is_stored = self._old.has_stored_history and position > Position(FIRST_MESSAGE)
        return None if is_stored or Position(index, offset) > self.end else Position(index, offset)

    def _has_an_answer_to_old(self) -> bool:
        end, new = len(self._old.segments), self._new
        if len(new.segments) <= end or new.has_stored_history or self._old.has_stored_history:
            return False
        return new.segment(end).role in _BY_THE_MODEL or (
            new.segment(end - 1).role in _BY_THE_MODEL
            and self._old.segment(end - 1, keep=False).role not in _BY_THE_MODEL
        )

    def _walk(self, is_known_to_continue: bool) -> Position:
        old, new = self._old.segments, self._new.segments
        is_stored = self._old.has_stored_history or self._new.has_stored_history
        last = FIRST_MESSAGE if is_stored else min(len(old), len(new))
        differing = compress(count(), map(ne, islice(old, last), new))
        shuffled_end = 0
        for decoded, index in enumerate(differing):
            if index < shuffled_end:
                continue
            if index in SETTINGS:
                self._note_setting(index)
            elif decoded > _MAX_SEGMENTS_DECODED:
                return Position(index)
            elif shuffled_end := self._end_of_shuffled_examples(index):
                self.differences.append(Difference(Position(index), "history_changed", "order"))
            elif (end := self._compare_segments(index)) is not None:
                return end
        self.is_whole = self._new.has_stored_history and is_known_to_continue if is_stored else last == len(old)
        return Position(last)

    def _note_setting(self, index: int) -> None:
        old, new = (prompt.segment(index, keep=False).value or {} for prompt in (self._old, self._new))
        if name := next((name for name in (*new, *old) if old.get(name) != new.get(name)), None):
            before, after = str(old.get(name)), str(new.get(name))
            looks = value_at(after, common_start(before, after))[0] if isinstance(new.get(name), str) else None
            self.differences.append(Difference(Position(index), "settings_changed", looks, setting=name))

    def _end_of_shuffled_examples(self, first: int) -> int:
        """Where the messages from this one on have been the same in another order, or 0. Examples often are."""
        old, new = self._old, self._new
        last = min(len(old.segments), len(new.segments), first + _MAX_SEGMENTS_DECODED)
        if self.continues or first < new.opening_end or new.segments[first] not in old.segments[first + 1 : last]:
            return 0
        balance = end = 0
        for index in range(first, last):
            balance += _digest(new.segment(index)) - _digest(old.segment(index, keep=False))
            end = end if balance else index + 1
        return end

    def _compare_segments(self, index: int) -> Position | None:
        """Notes the small changes in a segment. Returns where the overlap ends, if it ends there."""
        old, new = self._old.segment(index, keep=False), self._new.segment(index)
        end = self._compare_texts(index, old, new)
        if (other_media := new.start_of_other_media(old)) is None:
            return end
        if (limit := Position(index, other_media)) >= (end or Position(index + 1)):
            return end
        self.differences, self.is_whole = [one for one in self.differences if one.at < limit], False
        return limit

    def _compare_texts(self, index: int, old: Segment, new: Segment) -> Position | None:
        if old.role == new.role and old.text == new.text:
            return None
        if old.role != new.role or self._has_moved_up(index):
            return self._end_at(index, 0, old)
        is_history = index >= max(self._new.opening_end, FIRST_MESSAGE)
        cause: ChangeCause = (
            "tools_changed" if index == TOOLS else "history_changed" if is_history else "system_changed"
        )
        same = common_start(old.text, new.text)
        looks, value_start = value_at(new.text, same)
        if same == len(old.text) and index == len(self._old.segments) - 1:  # the last message has grown
            self.is_whole = True
            return Position(index, same)
        # Other conversations have other messages. Only a time or an id in what the application wrote is a fault.
        if is_history and not self.continues and not (looks and self._is_before_any_answer(index)):
            return Position(index, same)
        if sorted(old.blocks) == sorted(new.blocks) or is_reordering(old.text, new.text, same):
            self.differences.append(Difference(Position(index, same), cause, "order", value_start=same))
            return None
        found, end = self._small_edits(index, old, new, cause)
        if end is not None and index == TOOLS and _has_most_tools(old, new):
            added = sum(map(len, set(new.blocks) - set(old.blocks)))
            found, end = [Difference(Position(index, same), cause, None, added, value_start=value_start)], None
        if end is not None and not found:
            return self._end_at(index, end, old)
        self.differences += found
        return None if end is None else Position(index, end)

    def _has_moved_up(self, index: int) -> bool:
        """True if messages were dropped here. Those that follow may then look like small changes of each other."""
        is_history = self.continues and index >= self._new.opening_end
        return is_history and self._new.segments[index] in self._old.segments[index + 1 :]

    def _small_edits(
        self, index: int, old: Segment, new: Segment, cause: ChangeCause
    ) -> tuple[list[Difference], int | None]:
        """The edits up to the first that is not small, and where that one begins."""
        most_chars = max(_SMALL_CHARS, int(self._new.length * _SMALL_SHARE)) if self.continues else _SMALL_CHARS
        found: list[Difference] = []
        changed = 0
        for edit in edits_between(old.text, new.text, most_chars):
            looks, value_start = value_at(new.text, edit.start)
            changed += 0 if looks and is_one_value(edit) else edit.size
            is_rewritten = edit.size > most_chars or 2 * changed > max(len(old.text), len(new.text))
            is_compacted = cause == "history_changed" and edit.growth < -_COMPACTED_CHARS
            if (is_rewritten or is_compacted) and not self._is_a_reminder_gone(index, old, edit):
                return found, edit.start
            if edit.start == edit.end and not self.continues:
                looks = None  # to take a time out is to mend the fault
            elif edit.start == edit.end and not looks:
                looks = _looks_of_any(old.text[edit.old_start : edit.old_end])
            at = Position(index, edit.start)
            found.append(Difference(at, cause, looks, edit.end - edit.start, edit.growth, value_start))
        return found, None

    def _is_a_reminder_gone(self, index: int, old: Segment, edit: Edit) -> bool:
        return edit.start == edit.end and edit.size <= _SMALL_CHARS and self._may_hold_a_reminder(index, old)

    def _may_hold_a_reminder(self, index: int, old: Segment) -> bool:
        is_near_the_end = index >= max(len(self._old.segments) - _LAST_MESSAGES, self._new.opening_end)
        return self.continues and is_near_the_end and old.role not in _BY_THE_MODEL

    def _end_at(self, index: int, offset: int, old: Segment) -> Position:
        """Ends the overlap here, unless the old prompt only had a reminder in a message of its own."""
        if self._may_hold_a_reminder(index, old) and old.role in _BY_THE_APPLICATION and len(old.text) <= _SMALL_CHARS:
            later = range(index + 1, len(self._old.segments))
            is_gone = len(self._new.segments) >= len(self._old.segments) and all(
                self._old.segment(at, keep=False).text == self._new.segment(at - 1).text for at in later
            )
            if is_gone and (later or self._new.segment(index).role in _BY_THE_MODEL):
                looks = _looks_of_any(old.text)
                self.differences.append(Difference(Position(index), "history_changed", looks, len(old.text)))
                self.is_whole = True
                return Position(len(self._old.segments) - 1)
        return Position(index, offset)

    def _is_before_any_answer(self, index: int) -> bool:
        messages = range(self._new.opening_end, index + 1)
        return len(messages) <= _LAST_MESSAGES and all(
            self._new.segment(at).role not in _BY_THE_MODEL for at in messages
        )


def _digest(segment: Segment) -> int:
    return hash((segment.role, segment.text, str(segment.media)))


def _has_most_tools(old: Segment, new: Segment) -> bool:
    kept = sum(map(len, set(old.blocks) & set(new.blocks)))
    return kept >= _KEPT_SHARE_OF_TOOLS * max(len(old.text), len(new.text))


def _looks_of_any(text: str) -> Looks | None:
    """What the first number in a text that has gone is part of."""
    return value_at(text, next((at for at, char in enumerate(text) if char.isdigit()), 0))[0]
