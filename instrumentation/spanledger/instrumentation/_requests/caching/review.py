"""What a request could have read from the seller's cache, against what its answer says that it did read.

The seller's rules are applied three times: to the request as it was sent, to the steady request, which has no small
changes, and to that with the best markers and lifetime. A miss that even the first does not explain is the provider's.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from spanledger.instrumentation._requests.caching.overlap import Difference, Overlap
from spanledger.instrumentation._requests.caching.prefix_tokens import PrefixTokens
from spanledger.instrumentation._requests.caching.prompts import (
    FIRST_MESSAGE,
    START,
    Position,
    Prompt,
    markers_and_lifetime,
)
from spanledger.instrumentation._requests.caching.recent import Sender, Sent, keys_of, recent
from spanledger.instrumentation._requests.habits import ModelHabits
from spanledger.instrumentation._requests.parts import RequestParts
from spanledger.ledger.facts import Usage
from spanledger.ledger.pricing.caches import LOOK_BACK, CacheRules, Lifetime
from spanledger.ledger.reviews import CacheChoices, Change, Markers

_NS_PER_S = 10**9
_MAX_ENTRIES = 8
_FEWEST_TOKENS, _LEAST_SHARE = 64, 0.02
"""A change that costs less than either of these is within the error of our estimates."""
_REGAINED_FOR_EACH_CHANGED = 3
_HIT = 0.8
"""An answer that read less than this share of what the rules promise has missed through no fault of the request."""


class _Match(NamedTuple):
    sent: Sent
    overlap: Overlap


class _Reach(NamedTuple):
    """How far a read from the cache goes, and whose entry it is."""

    position: Position = START
    match: _Match | None = None

    @property
    def is_all_of_the_match(self) -> bool:
        return bool(self.match and self.match.overlap.is_whole and self.position == self.match.overlap.end)

    @property
    def differences(self) -> list[Difference]:
        """The changes that stand in the way of this read."""
        found = self.match.overlap.differences if self.match else ()
        return [one for one in found if one.at < self.position or self.is_all_of_the_match]


class CacheReview:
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
        self._prompt = prompt = Prompt(parts, system_messages, rules)
        self._rules, self._now_ns = rules, sent_ns
        self._markers, self._lifetime = markers_and_lifetime(parts, prompt, rules)
        self.sent = Sent(prompt, keys_of(prompt, sender), sent_ns, sender.run_id)
        self._matches = list(self._find_matches(before))
        self._continued = next((one for one in self._matches if one.overlap.continues and one.overlap.is_whole), None)
        self._is_compacted = not self._continued and any(one.sent is before for one in self._matches)
        self._steady = self._furthest(self._entries_read)
        self._as_sent = self._steady
        if self._steady.differences:
            self._as_sent = self._furthest(partial(self._entries_read, as_sent=True))
        self._is_readable = self._is_parallel = False
        self._unwritten_from: Position | None = None
        self._note_shared_prefix()
        if rules.marker:
            self._note_entries()
        else:
            self.sent.entries = {prompt.end: self._expiry(self._lifetime)}
        self._has_a_twin = recent.has_opening_under_way(self.sent.keys)
        recent.add_under_way(self.sent)

    @property
    def keeps_history(self) -> bool:
        """True if the request has all of the one that it continues."""
        return self._continued is not None

    @property
    def has_new_history(self) -> bool:
        """True if its messages are a compaction of an earlier request's, or another conversation's."""
        return bool(self._matches) and not any(one.overlap.is_whole for one in self._matches)

    def became_readable(self) -> None:
        """The answer has begun, so later requests can read this one's entries."""
        if not self._is_readable and self.sent.prompt:
            self._is_readable = True
            recent.add_readable(self.sent, self._prompt.length)
            if self._continued:  # all its text is in this one
                recent.forget(self._continued.sent)

    def close(self) -> None:
        self._prompt.forget_decoded()
        if not self._is_readable:
            recent.forget(self.sent)

    # As the request is sent.

    def _find_matches(self, before: Sent | None) -> Iterator[_Match]:
        prompt, seen, has_opening = self._prompt, {before}, False
        if before and (old := before.prompt) and before.keys[-1:] == self.sent.keys[-1:]:
            yield (match := _Match(before, Overlap(old, prompt, is_known_to_continue=True)))
            if match.overlap.is_whole and self._is_within(before, self._lifetime):
                return
        for sent, is_close in recent.readable(self.sent.keys):
            if has_opening and not is_close:
                return
            if sent not in seen and (old := sent.prompt):
                seen.add(sent)
                yield (match := _Match(sent, Overlap(old, prompt, is_known_to_continue=False)))
                has_opening |= match.overlap.end >= Position(prompt.opening_end)

    def _furthest(self, positions_of: Callable[[_Match], Iterable[Position]]) -> _Reach:
        reaches = (_Reach(position, match) for match in self._matches for position in positions_of(match))
        return max(reaches, key=_rank, default=_Reach())

    def _entries_read(self, match: _Match, *, as_sent: bool = False) -> Iterator[Position]:
        """Where a read from this predecessor's entries could end. Small changes count only `as_sent`."""
        sent, overlap = match
        is_broken = as_sent and bool(overlap.differences)
        limit = overlap.differences[0].at if is_broken else overlap.end
        for position, expires_ns in list(sent.entries.items()):
            if expires_ns < self._now_ns:
                continue
            if not self._rules.marker:
                is_stored = (overlap.is_whole and not is_broken) or not self._rules.needs_two_sightings
                yield limit if is_stored else min(limit, sent.shared)
            elif (own := overlap.in_new(position)) and not (is_broken and position > limit) and self._is_looked_up(own):
                yield own

    def _is_looked_up(self, position: Position) -> bool:
        is_near = any(position <= one and one.segment - position.segment <= LOOK_BACK for one in self._markers)
        return is_near and self._prompt.end_of_block_before(position) == position

    def _is_within(self, sent: Sent, lifetime: Lifetime) -> bool:
        return self._now_ns - sent.sent_ns <= lifetime.seconds * _NS_PER_S

    def _expiry(self, lifetime: Lifetime) -> int:
        return self._now_ns + lifetime.seconds * _NS_PER_S

    def _markable_end(self, match: _Match) -> Position:
        end = match.overlap.end
        return self._prompt.end_of_block_before(end) if self._rules.marker else end

    def _note_shared_prefix(self) -> None:
        prompt, rules = self._prompt, self._rules
        if self._continued:
            self.sent.shared = self._continued.sent.shared
        elif rules.marker or rules.needs_two_sightings:
            found = [(sent, sent.prompt) for sent in recent.under_way(self.sent.keys)]
            parallel = [_Match(sent, Overlap(old, prompt, is_known_to_continue=False)) for sent, old in found if old]
            closest = max((*self._matches, *parallel), key=self._markable_end, default=None)
            if closest is None or not prompt.bytes_before(shared := self._markable_end(closest)):
                self.sent.shared = Position(prompt.opening_end) if rules.marker else START
            elif self._is_compacted:
                self.sent.shared = min(shared, closest.sent.shared)
            else:
                self.sent.shared, self._is_parallel = shared, closest in parallel
                earlier = closest.overlap.in_new(closest.sent.shared)
                if rules.marker and earlier and earlier < shared:
                    self._unwritten_from, closest.sent.shared = earlier, shared

    def _note_entries(self) -> None:
        entries: dict[Position, int] = {}
        if match := self._steady.match or self._continued:
            inherited = ((match.overlap.in_new(one), ns) for one, ns in list(match.sent.entries.items()))
            entries = {position: ns for position, ns in inherited if position and ns >= self._now_ns}
        if self._steady.match:  # a read renews its entry
            entries[self._steady.position] = max(entries.get(self._steady.position, 0), self._expiry(self._lifetime))
        entries |= {position: self._expiry(lifetime) for position, lifetime in self._markers.items()}
        ordered = sorted(entries.items())
        self.sent.entries = dict(ordered[: _MAX_ENTRIES // 2] + ordered[-_MAX_ENTRIES // 2 :])

    # Once it is answered.

    def findings(self, usage: Usage, habits: ModelHabits) -> tuple[Change | None, CacheChoices | None]:
        rules = self._rules
        has_choices = bool(rules.marker or (rules.longer and self._lifetime != rules.longer))
        if (usage.cache_read is None and not rules.omits_zero) or not (has_choices or self._steady.differences):
            return None, None
        self._usage, self._prefix = usage, PrefixTokens(self._prompt, habits, usage.input or 0)
        read, promised = usage.cache_read or 0, self._promised()
        has_missed = read < _HIT * promised - rules.step
        change = self._change(self._steady, promised if has_missed else read)
        if not has_choices or has_missed or self._is_compacted:
            return change, None
        choices = self._choices(read + (change.tokens if change else 0))
        if not change and choices:
            longest = self._best_within(rules.longer or self._lifetime)
            change = self._described(longest, 0) if longest.differences else None
        return change, choices

    def _promised(self) -> int:
        """What the seller's rules promise of the request as it was sent."""
        reach, rules, read = self._as_sent, self._rules, self._usage.cache_read or 0
        first = self._steady.differences[:1]
        if first and first[0].at.segment < self._prompt.opening_end and not rules.is_order_known:
            return 0
        if rules.marker and read and reach.match and not reach.is_all_of_the_match:
            self._prefix.learn(reach.position, read)
        return self._cached(reach, as_sent=True)

    def _change(self, reach: _Reach, read: int) -> Change | None:
        # A new version of a prompt is one change, however many of its first requests go out together.
        if not (differences := reach.differences) or (self._has_a_twin and self._may_be_meant(reach)):
            return None
        whole, per_byte = self._usage.input or 0, self._prefix.per_byte
        least = max(_FEWEST_TOKENS, _LEAST_SHARE * whole)
        if not self._rules.marker and self._tokens(reach) - self._prefix.before(differences[0].at) < least:
            return None
        regained = self._cached(reach) - read
        is_small = regained >= _REGAINED_FOR_EACH_CHANGED * per_byte * sum(one.chars for one in differences)
        return self._described(reach, regained) if regained >= least and is_small else None

    def _described(self, reach: _Reach, tokens: int) -> Change:
        first, *later = reach.differences
        is_in_a_message = first.at.segment >= FIRST_MESSAGE
        return Change(
            first.cause,
            tokens,
            message=first.at.segment - FIRST_MESSAGE + 1 if is_in_a_message else 0,
            character=0 if first.setting else first.value_start + 1,
            looks_like=first.looks_like,
            setting=first.setting,
            also=tuple(dict.fromkeys(one.cause for one in later if one.cause != first.cause)),
            may_be_meant=self._may_be_meant(reach),
        )

    def _may_be_meant(self, reach: _Reach) -> bool:
        """Between conversations, a change is plainly a fault only if it is a time, an id or an order within one run."""
        assert reach.match is not None
        is_plain = reach.differences[0].looks_like and reach.match.sent.run_id == self.sent.run_id
        return not (reach.match.overlap.continues or is_plain)

    def _best_within(self, lifetime: Lifetime) -> _Reach:
        """How far the best markers would have read, if entries lasted this long."""
        return self._furthest(lambda match: [self._markable_end(match)] * self._is_within(match.sent, lifetime))

    def _choices(self, read: int) -> CacheChoices | None:
        rules, usage = self._rules, self._usage
        if (usage.input or 0) < rules.minimum:
            return None
        if self._markers and (cached := (usage.cache_read or 0) + (usage.cache_write or 0)):
            self._prefix.learn(max(self._markers), cached)

        def beyond_steady(reach: _Reach) -> int:
            is_further = self._prompt.normal(reach.position) > self._prompt.normal(self._steady.position)
            return max(self._cached(reach), read) if is_further else read

        reusable, reusable_longer = beyond_steady(self._best_within(self._lifetime)), None
        if (longer := rules.longer) and self._lifetime != longer:
            reusable_longer = beyond_steady(self._best_within(longer))
        if not rules.marker:
            return CacheChoices("automatic", reusable=read, reusable_longer=reusable_longer)
        shared = self._shared_tokens()
        earlier = self._cached(_Reach(self._unwritten_from)) if self._unwritten_from and shared else shared
        return CacheChoices(
            self._where_marked(),
            is_long=self._lifetime == longer,
            shared=shared,
            unwritten=max(shared - earlier, 0),
            reusable=reusable,
            reusable_longer=reusable_longer,
            is_parallel=self._is_parallel and bool(shared),
        )

    def _shared_tokens(self) -> int:
        if self._continued and self._continued.sent.shared_tokens is not None:
            tokens = self._continued.sent.shared_tokens
        else:
            tokens = self._cached(_Reach(self.sent.shared))
        self.sent.shared_tokens = tokens
        return tokens

    def _where_marked(self) -> Markers:
        opening_end = self._prompt.normal(Position(self._prompt.opening_end))
        in_messages = {self._prompt.normal(one) > opening_end for one in self._markers}
        if not in_messages:  # a gateway may add markers of its own
            return "end" if self._usage.cache_write or self._usage.cache_read else "none"
        return "both" if len(in_messages) > 1 else "end" if True in in_messages else "start"

    def _cached(self, reach: _Reach, *, as_sent: bool = False) -> int:
        """The tokens that the cache gives for a reach. What has changed is paid for even once it has been moved."""
        changed = 0 if as_sent else sum(one.chars for one in reach.differences) * self._prefix.per_byte
        tokens = round(self._tokens(reach) - changed)
        return tokens - tokens % self._rules.step if tokens >= self._rules.minimum else 0

    def _tokens(self, reach: _Reach) -> float:
        if reach.match and reach.is_all_of_the_match and (tokens := reach.match.sent.input_tokens):
            is_answered_here = self._rules.keeps_output and reach.match.overlap.continues
            return min(tokens + reach.match.sent.shown_output_tokens * is_answered_here, self._usage.input or 0)
        return self._prefix.before(reach.position)


def _rank(reach: _Reach) -> tuple[Position, bool, int]:
    """Of two reads that go as far, the one with fewer changes in its way is the truer."""
    return reach.position, reach.is_all_of_the_match, -len(reach.differences)
