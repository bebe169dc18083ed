"""The small edits by which one text differs from another, and what they look like."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from zlib import adler32

from spanledger.ledger.reviews import Looks

_ANCHOR_CHARS = 48
_LONGEST_VALUE = 80
_MAX_EDITS = 32
_MOST_CHARS_SORTED = 8_000

_TIME = re.compile(
    r"\d{4}[-/.]\d\d[-/.]\d\d(?:[T _]\d\d[-:.\d]*)?|\b\d\d?[/.]\d\d?[/.]\d{2,4}\b|\b\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?"
    r"|\b1[6-9]\d{8}(?:\.\d+|(?:\d{3}){1,3})?\b|\b20\d\d[01]\d[0-3]\d[-T_]?[0-2]\d[0-5]\d+"
    r"|\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
    r"|\b(?:\d\d? )?(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]* \d+"
    r"|\b\d+ (?:second|minute|hour|day)s? ago"
)
_ID = re.compile(
    r"(?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})|(?<![A-Za-z0-9])(?:[0-9a-f]{8,}|\d{6,})(?![A-Za-z0-9])"
    r"|(?<![A-Za-z0-9])(?=[A-Za-z0-9]*\d[A-Za-z]+\d)[A-Za-z0-9]{6,}"
)
_VALUES: tuple[tuple[Looks, re.Pattern[str]], ...] = (("time", _TIME), ("id", _ID))
_MAY_BE_A_VALUE = re.compile(r"\d[-/.:\dA-Za-z]|[A-Za-z]\d|day|ago")
_WORDS = re.compile(r"\w+").findall


class Edit(NamedTuple):
    """A stretch of the old text, and the stretch of the new one that stands in its place."""

    old_start: int
    old_end: int
    start: int
    end: int

    @property
    def size(self) -> int:
        return max(self.old_end - self.old_start, self.end - self.start)

    @property
    def growth(self) -> int:
        return (self.end - self.start) - (self.old_end - self.old_start)


def common_start(old: str, new: str) -> int:
    """The length of the common prefix. Halving compares each character about twice, and never in Python."""
    same, unknown = 0, min(len(old), len(new))
    if old[:_ANCHOR_CHARS] != new[:_ANCHOR_CHARS]:
        unknown = min(unknown, _ANCHOR_CHARS)
    while unknown:
        half = (unknown + 1) // 2
        if old[same : same + half] == new[same : same + half]:
            same, unknown = same + half, unknown - half
        else:
            unknown = half - 1
    return same


def edits_between(old: str, new: str, most_chars: int) -> Iterator[Edit]:
    """Yields the edits in order. One that is longer than `most_chars` covers all the rest of both texts."""
    old_at = at = 0
    for number in range(_MAX_EDITS + 1):
        same = common_start(old[old_at:], new[at:])
        old_at, at = old_at + same, at + same
        if old_at == len(old) and at == len(new):
            return
        found = _edit_at(old, old_at, new, at, most_chars) if number < _MAX_EDITS else None
        yield (edit := found or Edit(old_at, len(old), at, len(new)))
        old_at, at = edit.old_end, edit.end


def _edit_at(old: str, old_at: int, new: str, at: int, most_chars: int) -> Edit | None:
    """Finds where the texts agree again: up to their ends if they can, since a short anchor may recur."""
    ending = min(len(old) - old_at, len(new) - at)
    needed = max(len(old) - old_at, len(new) - at) - most_chars
    meetings = []
    if needed <= ending and (needed <= 0 or old.endswith(new[-needed:])):
        meetings.append((len(old) - max(needed, 0), len(new) - max(needed, 0)))
    skipped = 0
    while not meetings and skipped <= most_chars:
        anchor = old[old_at + skipped : old_at + skipped + _ANCHOR_CHARS]
        if len(anchor) == _ANCHOR_CHARS and (found := new.find(anchor, at, at + most_chars + _ANCHOR_CHARS)) >= 0:
            meetings.append((old_at + skipped, found))
        skipped = min(2 * skipped or 16, most_chars) if skipped < most_chars else most_chars + 1
    for old_end, end in meetings:
        same = common_start(old[old_at:old_end][::-1], new[at:end][::-1])
        return Edit(old_at, old_end - same, at, end - same)
    return None


def value_at(text: str, at: int) -> tuple[Looks | None, int]:
    """What the value at a place looks like, and where it begins. Two times or ids may share their first characters."""
    if not _MAY_BE_A_VALUE.search(text, max(at - _LONGEST_VALUE // 4, 0), at + _LONGEST_VALUE // 4):
        return None, at
    for looks, pattern in _VALUES:
        for found in pattern.finditer(text, max(at - _LONGEST_VALUE // 2, 0), at + _LONGEST_VALUE // 2):
            if found.start() <= at <= found.end():
                return looks, found.start()
    return None, at


def is_one_value(edit: Edit) -> bool:
    return edit.size <= _LONGEST_VALUE


def is_reordering(old: str, new: str, same: int) -> bool:
    """True if the texts have the same words. `same` is the length of their common start."""
    # Half of Adler's checksum is a sum of bytes, which rules out most texts quickly.
    if len(old) != len(new) or adler32(old.encode()) & 0xFFFF != adler32(new.encode()) & 0xFFFF:
        return False
    end = len(new) - common_start(old[::-1], new[::-1])
    looks, start = value_at(new, same)
    if looks == "time" and (one := _TIME.match(new, start)) and one.end() >= end:  # 10:01:02 has become 10:02:01
        return False
    old, new = (text[max(same - _LONGEST_VALUE, 0) : end + _LONGEST_VALUE] for text in (old, new))
    if len(new) > _MOST_CHARS_SORTED:  # sorting would hold the request up, and chance hardly passes all these checks
        return all(old.count(char) == new.count(char) for char in " e1")
    return sorted(_WORDS(old)) == sorted(_WORDS(new))
