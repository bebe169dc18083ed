"""What a request could have read from the seller's cache, against what its answer says that it did read.

The seller's rules are applied three times: to the request as it was sent, to the steady request, which has no small
changes, and to that with the best markers and lifetime. A miss that even the first does not explain is the provider's.
"""

from spanledger.instrumentation._requests.caching.comparison import Comparison, Reach
from spanledger.instrumentation._requests.caching.prefix_tokens import PrefixTokens
from spanledger.instrumentation._requests.caching.prompts import FIRST_MESSAGE, Position
from spanledger.instrumentation._requests.habits import ModelHabits
from spanledger.ledger.facts import Usage
from spanledger.ledger.reviews import CacheChoices, Change, Markers

_FEWEST_TOKENS, _LEAST_SHARE = 64, 0.02
"""A change that costs less than either of these is within the error of our estimates."""
_REGAINED_FOR_EACH_CHANGED = 3
_HIT = 0.8
"""An answer that read less than this share of what the rules promise has missed through no fault of the request."""


def review_cache(compared: Comparison, usage: Usage, habits: ModelHabits) -> tuple[Change | None, CacheChoices | None]:
    rules = compared.rules
    has_choices = bool(rules.marker or (rules.longer and compared.lifetime != rules.longer))
    if (usage.cache_read is None and not rules.omits_zero) or not (has_choices or compared.steady.differences):
        return None, None
    return _CacheReview(compared, usage, habits).findings(has_choices=has_choices)


class _CacheReview:
    def __init__(self, compared: Comparison, usage: Usage, habits: ModelHabits) -> None:
        self._compared, self._prompt, self._rules, self._usage = compared, compared.prompt, compared.rules, usage
        self._prefix = PrefixTokens(compared.prompt, habits, usage.input or 0)

    def findings(self, *, has_choices: bool) -> tuple[Change | None, CacheChoices | None]:
        rules, read, promised = self._rules, self._usage.cache_read or 0, self._promised()
        has_missed = read < _HIT * promised - rules.step
        change = self._change(self._compared.steady, promised if has_missed else read)
        if not has_choices or has_missed or self._compared.is_compacted:
            return change, None
        longest = self._compared.best_within(rules.longer or self._compared.lifetime)
        choices = self._choices(read + (change.tokens if change else 0), longest)
        if not change and choices and longest.differences:
            change = self._described(longest, 0)
        return change, choices

    def _promised(self) -> int:
        """What the seller's rules promise of the request as it was sent."""
        reach, rules, read = self._compared.as_sent, self._rules, self._usage.cache_read or 0
        first = self._compared.steady.differences[:1]
        if first and first[0].at.segment < self._prompt.opening_end and not rules.is_order_known:
            return 0
        if rules.marker and read and reach.match and not reach.is_all_of_the_match:
            self._prefix.learn(reach.position, read)
        return self._cached(reach, as_sent=True)

    def _change(self, reach: Reach, read: int) -> Change | None:
        # A new version of a prompt is one change, however many of its first requests go out together.
        if not (differences := reach.differences) or (self._compared.has_a_twin and self._may_be_meant(reach)):
            return None
        whole, per_byte = self._usage.input or 0, self._prefix.per_byte
        least = max(_FEWEST_TOKENS, _LEAST_SHARE * whole)
        if not self._rules.marker and self._tokens(reach) - self._prefix.before(differences[0].at) < least:
            return None
        regained = self._cached(reach) - read
        is_small = regained >= _REGAINED_FOR_EACH_CHANGED * per_byte * sum(one.chars for one in differences)
        return self._described(reach, regained) if regained >= least and is_small else None

    def _described(self, reach: Reach, tokens: int) -> Change:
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

    def _may_be_meant(self, reach: Reach) -> bool:
        """Between conversations, a change is plainly a fault only if it is a time, an id or an order within one run."""
        assert reach.match is not None
        is_in_one_run = reach.match.sent.sender.run_id == self._compared.sent.sender.run_id
        return not (reach.match.overlap.continues or (is_in_one_run and reach.differences[0].looks_like))

    def _choices(self, read: int, longest: Reach) -> CacheChoices | None:
        """`longest` is how far the best markers would have read within the longest lifetime on offer."""
        rules, usage = self._rules, self._usage
        if (usage.input or 0) < rules.minimum:
            return None
        if self._compared.markers and (cached := (usage.cache_read or 0) + (usage.cache_write or 0)):
            self._prefix.learn(max(self._compared.markers), cached)

        def beyond_steady(reach: Reach) -> int:
            is_further = self._prompt.normal(reach.position) > self._prompt.normal(self._compared.steady.position)
            return max(self._cached(reach), read) if is_further else read

        reusable, reusable_longer = beyond_steady(self._compared.best_within(self._compared.lifetime)), None
        if (longer := rules.longer) and self._compared.lifetime != longer:
            reusable_longer = beyond_steady(longest)
        if not rules.marker:
            return CacheChoices("automatic", reusable=read, reusable_longer=reusable_longer)
        shared, unwritten_from = self._shared_tokens(), self._compared.unwritten_from
        earlier = self._cached(Reach(unwritten_from)) if unwritten_from and shared else shared
        return CacheChoices(
            self._where_marked(),
            is_long=self._compared.lifetime == longer,
            shared=shared,
            unwritten=max(shared - earlier, 0),
            reusable=reusable,
            reusable_longer=reusable_longer,
            is_parallel=self._compared.is_parallel and bool(shared),
        )

    def _shared_tokens(self) -> int:
        sent, continued = self._compared.sent, self._compared.continued
        known = continued.sent.shared_tokens if continued else None
        sent.shared_tokens = self._cached(Reach(sent.shared)) if known is None else known
        return sent.shared_tokens

    def _where_marked(self) -> Markers:
        opening_end = self._prompt.normal(Position(self._prompt.opening_end))
        in_messages = {self._prompt.normal(one) > opening_end for one in self._compared.markers}
        if not in_messages:  # a gateway may add markers of its own
            return "end" if self._usage.cache_write or self._usage.cache_read else "none"
        return "both" if len(in_messages) > 1 else "end" if True in in_messages else "start"

    def _cached(self, reach: Reach, *, as_sent: bool = False) -> int:
        """The tokens that the cache gives for a reach. What has changed is paid for even once it has been moved."""
        changed = 0 if as_sent else sum(one.chars for one in reach.differences) * self._prefix.per_byte
        tokens = round(self._tokens(reach) - changed)
        return tokens - tokens % self._rules.step if tokens >= self._rules.minimum else 0

    def _tokens(self, reach: Reach) -> float:
        if reach.match and reach.is_all_of_the_match and (tokens := reach.match.sent.input_tokens):
            is_answered_here = self._rules.keeps_output and reach.match.overlap.continues
            return min(tokens + reach.match.sent.shown_output_tokens * is_answered_here, self._usage.input or 0)
        return self._prefix.before(reach.position)
