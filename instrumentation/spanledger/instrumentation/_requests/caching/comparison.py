"""How far a request can read from the seller's cache, given the requests before it and the seller's rules."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from spanledger.instrumentation._requests.caching.overlap import Difference, Overlap
from spanledger.instrumentation._requests.caching.prompts import (
    START,
    Position,
    Prompt,
    markers_and_lifetime,
)
from spanledger.instrumentation._requests.caching.recent import Sender, Sent, recent
from spanledger.instrumentation._requests.parts import RequestParts
from spanledger.ledger.pricing.caches import LOOK_BACK, CacheRules, Lifetime
from spanledger.ledger.reviews import ChangeCause

_NS_PER_S = 10**9
_MAX_ENTRIES = 8


class Match(NamedTuple):
    sent: Sent
    overlap: Overlap


class Reach(NamedTuple):
    """How far a read from the cache goes, and whose entry it is."""

    position: Position = START
    match: Match | None = None

    @property
    def is_all_of_the_match(self) -> bool:
        return bool(self.match and self.match.overlap.is_whole and self.position == self.match.overlap.end)

    @property
    def differences(self) -> list[Difference]:
        """The changes that stand in the way of this read."""
        found = self.match.overlap.differences if self.match else ()
        return [one for one in found if one.at < self.position or self.is_all_of_the_match]


class Comparison:
    """It compares as the request is sent, since only the entries of that moment can be read."""

    def __init__(
        self,
        parts: RequestParts,
        system_messages: int,
        rules: CacheRules,
        sender: Sender,
        before: Sent | None,
        sent_ns: int,
    ) -> None:
        """`before` is the request that it continues."""
        self.prompt = prompt = Prompt(parts, system_messages, rules)
        self.rules, self._now_ns = rules, sent_ns
        self.markers, self.lifetime = markers_and_lifetime(parts, prompt, rules)
        self.sent = Sent(prompt, sender, recent.keys_of(prompt, sender, (bool(self.markers), self.lifetime)), sent_ns)
        self._matches = self._find_matches(before)
        self.continued = next((one for one in self._matches if one.overlap.continues and one.overlap.is_whole), None)
        self.is_compacted = not self.continued and any(one.sent is before for one in self._matches)
        self.steady = self._furthest(self._entries_read)
        """How far it would read without its small changes."""
        self.as_sent = self.steady
        if self.steady.differences:
            self.as_sent = self._furthest(partial(self._entries_read, as_sent=True))
        self._is_readable = self.is_parallel = False
        self.unwritten_from: Position | None = None
        """From here on, an earlier request had the shared prefix too, but could not know that it was shared."""
        self._note_shared_prefix()
        if rules.marker:
            self._note_entries()
        else:
            self.sent.entries = {prompt.end: self._expiry(self.lifetime)}
        self.has_a_twin = recent.has_opening_under_way(self.sent.keys)
        """A request with the very same opening is under way."""
        recent.add_under_way(self.sent)

    def best_within(self, lifetime: Lifetime) -> Reach:
        """How far the best markers would have read, if entries lasted this long."""
        return self._furthest(
            lambda match: [self._markable_end(match)] if self._is_within(match.sent, lifetime) else []
        )

    def parts_with_new_content(self, *, has_read: bool) -> set[ChangeCause]:
        """The parts in which a difference is meant, since it is a compaction, another conversation or another agent."""
        overlaps = [one.overlap for one in self._matches]
        parts: set[ChangeCause] = set()
        if overlaps and not any(one.is_whole for one in overlaps):
            parts.add("history_changed")
        if overlaps and (has_read or not any(one.has_the_opening for one in overlaps)):
            parts |= {"tools_changed", "system_changed"}
        return parts

    def became_readable(self) -> None:
        """The answer has begun, so later requests can read this one's entries."""
        if not self._is_readable and self.sent.prompt:
            self._is_readable = True
            recent.add_readable(self.sent, self.prompt.held_bytes)
            if self.continued:  # all its text is in this one
                recent.forget(self.continued.sent)

    def close(self) -> None:
        self.prompt.forget_decoded()
        if not self._is_readable:
            recent.forget(self.sent)

    def _find_matches(self, before: Sent | None) -> list[Match]:
        sender, keys = self.sent.sender, self.sent.keys
        matches: dict[Sent, Match] = {}

        def compare(sent: Sent) -> None:
            if sent not in matches and (old := sent.prompt):
                matches[sent] = Match(sent, Overlap(old, self.prompt, is_known_to_continue=sent is before))

        def has_found_the_opening() -> bool:
            return any(one.overlap.has_the_opening for one in matches.values() if one.sent is not before)

        if before and before.sender.cache == sender.cache:
            compare(before)
            if before in matches and matches[before].overlap.is_whole and self._is_within(before, self.lifetime):
                return [matches[before]]
        for sent in recent.readable(keys.close, sender.run_id):
            compare(sent)
        if not has_found_the_opening():
            for sent in recent.readable(keys.loose, sender.run_id):
                compare(sent)
                if has_found_the_opening():
                    break
        return list(matches.values())

    def _furthest(self, positions_of: Callable[[Match], Iterable[Position]]) -> Reach:
        reaches = (Reach(position, match) for match in self._matches for position in positions_of(match))
        return max(reaches, key=_rank, default=Reach())

    def _entries_read(self, match: Match, *, as_sent: bool = False) -> Iterator[Position]:
        """Where a read from this predecessor's entries could end. Small changes count only `as_sent`."""
        sent, overlap = match
        is_broken = as_sent and bool(overlap.differences)
        limit = overlap.differences[0].at if is_broken else overlap.end
        for position, expires_ns in list(sent.entries.items()):
            if expires_ns < self._now_ns:
                continue
            if not self.rules.marker:
                is_stored = (overlap.is_whole and not is_broken) or not self.rules.needs_two_sightings
                yield limit if is_stored else min(limit, sent.shared)
            elif (own := overlap.in_new(position)) and not (is_broken and position > limit) and self._is_looked_up(own):
                yield own

    def _is_looked_up(self, position: Position) -> bool:
        is_near = any(position <= one and one.segment - position.segment <= LOOK_BACK for one in self.markers)
        return is_near and self.prompt.end_of_block_before(position) == position

    def _is_within(self, sent: Sent, lifetime: Lifetime) -> bool:
        return self._now_ns - sent.sent_ns <= lifetime.seconds * _NS_PER_S

    def _expiry(self, lifetime: Lifetime) -> int:
        return self._now_ns + lifetime.seconds * _NS_PER_S

    def _markable_end(self, match: Match) -> Position:
        end = match.overlap.end
        return self.prompt.end_of_block_before(end) if self.rules.marker else end

    def _note_shared_prefix(self) -> None:
        prompt, rules = self.prompt, self.rules
        if self.continued:
            self.sent.shared = self.continued.sent.shared
        elif rules.marker or rules.needs_two_sightings:
            found = [(sent, sent.prompt) for sent in recent.under_way(self.sent.keys, self.sent.sender.run_id)]
            parallel = [Match(sent, Overlap(old, prompt, is_known_to_continue=False)) for sent, old in found if old]
            closest = max((*self._matches, *parallel), key=self._markable_end, default=None)
            if closest is None or not prompt.bytes_before(shared := self._markable_end(closest)):
                self.sent.shared = Position(prompt.opening_end) if rules.marker else START
            elif self.is_compacted:
                self.sent.shared = min(shared, closest.sent.shared)
            else:
                self.sent.shared, self.is_parallel = shared, closest in parallel
                earlier = closest.overlap.in_new(closest.sent.shared)
                if rules.marker and earlier and earlier < shared:
                    self.unwritten_from = earlier
                    closest.sent.shared = shared  # so that only one request pays for that write

    def _note_entries(self) -> None:
        entries: dict[Position, int] = {}
        if match := self.steady.match or self.continued:
            inherited = ((match.overlap.in_new(one), ns) for one, ns in list(match.sent.entries.items()))
            entries = {position: ns for position, ns in inherited if position and ns >= self._now_ns}
        if self.steady.match:  # a read renews its entry
            entries[self.steady.position] = max(entries.get(self.steady.position, 0), self._expiry(self.lifetime))
        entries |= {position: self._expiry(lifetime) for position, lifetime in self.markers.items()}
        ordered = sorted(entries.items())
        self.sent.entries = dict(ordered[: _MAX_ENTRIES // 2] + ordered[-_MAX_ENTRIES // 2 :])


def _rank(reach: Reach) -> tuple[Position, bool, int]:
    """Of two reads that go as far, the one with fewer changes in its way is the truer."""
    return reach.position, reach.is_all_of_the_match, -len(reach.differences)
