"""How many of an answered request's tokens lie before a position in its prompt."""

from operator import sub

from spanledger.instrumentation._requests.caching.prompts import FIRST_MESSAGE, SETTINGS, TOOLS, Position, Prompt
from spanledger.instrumentation._requests.habits import ModelHabits
from spanledger.instrumentation._requests.parts import decoded
from spanledger.instrumentation._requests.sizes import Size, size_of_message, size_of_text, total_size

_LONG_SIDE_BYTES = 50_000


class PrefixTokens:
    def __init__(self, prompt: Prompt, habits: ModelHabits, input_tokens: int) -> None:
        self._prompt, self._habits, self._whole = prompt, habits, input_tokens
        self.per_byte = min(input_tokens / max(prompt.length, 1), 1)
        self._known: dict[Position, float] = {}

    def learn(self, position: Position, tokens: int) -> None:
        """Takes a count from the answer, which is more exact than any estimate."""
        self._known.setdefault(self._prompt.normal(position), tokens)

    def before(self, position: Position) -> float:
        position = self._prompt.normal(position)
        if position not in self._known:
            self._known[position] = self._estimated(position)
        return self._known[position]

    def _estimated(self, position: Position) -> float:
        """The request's own count, shared out by size. A side that is long or cannot be measured gets the rest."""
        prompt, whole, (index, offset) = self._prompt, self._whole, position
        if not (early_bytes := prompt.bytes_before(position)):
            return 0
        late_bytes = prompt.length - early_bytes
        early, late = self._halves(position) if offset else (Size(), Size())
        is_stored_before = prompt.has_stored_history and index > FIRST_MESSAGE
        before = after = None
        if not (is_stored_before or early_bytes > max(_LONG_SIDE_BYTES, late_bytes)):
            before = self._tokens(early, range(index))
        if (is_stored_before or not prompt.has_stored_history) and late_bytes <= max(_LONG_SIDE_BYTES, early_bytes):
            after = self._tokens(late, range(index + bool(offset), len(prompt.segments)))
        if before is None:
            return 0 if after is None else max(whole - after, 0)
        return min(before, whole) if after is None else whole * before / max(before + after, 1)

    def _tokens(self, half: Size, segments: range) -> float | None:
        size = total_size([half, *map(self._size_of, segments)])
        return None if size.unmeasured else self._habits.tokens(size)

    def _size_of(self, index: int) -> Size:
        if index in SETTINGS or not (raw := self._prompt.segments[index]):
            return Size()
        return size_of_text(bytes(raw).decode(errors="replace")) if index == TOOLS else size_of_message(decoded(raw))

    def _halves(self, position: Position) -> tuple[Size, Size]:
        """The sizes of a segment's two parts. Its pictures and files all count on the side of the first."""
        index, offset = position
        segment = self._prompt.segment(index)
        is_early = not self._prompt.has_media_before(position) if segment.media else 2 * offset < len(segment.text)
        measured = size_of_text(segment.text[:offset] if is_early else segment.text[offset:])
        rest = Size(*(max(count, 0) for count in map(sub, self._size_of(index), measured)))
        return (measured, rest) if is_early else (rest, measured)
