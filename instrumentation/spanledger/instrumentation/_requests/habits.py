"""What this process has learnt of each model from its answered calls."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable
from operator import mul
from statistics import fmean
from typing import NamedTuple

from spanledger.instrumentation._requests.parts import Style
from spanledger.instrumentation._requests.sizes import Size
from spanledger.instrumentation._shared.runtime import keep_latest
from spanledger.ledger.facts import Usage

_MAX_MODELS = 128
_MAX_SAMPLES = 32
_FIRST_SAMPLES = 16
_LONG_REQUEST_BYTES = 100_000
_BYTES_FOR_EACH_MEASURED = 50
_FIRST_OUTPUT_TOKENS = 250


class _Weight(NamedTuple):
    first: float
    """The tokens for each unit, before any call is answered."""
    spread: float
    """By how much a model may differ from that."""


_WEIGHTS = {
    "typical tokens": _Weight(1, 1),
    "chars": _Weight(0, 0.1),
    "digits": _Weight(0, 0.3),
    "marks": _Weight(0, 0.1),
    "indents": _Weight(0, 0.2),
    "extra bytes": _Weight(0, 0.2),
    "messages": _Weight(4, 3),
    "images": _Weight(1000, 5000),
    "the request": _Weight(3, 50),
    "having tools": _Weight(0, 300),
}
_FIRST_WEIGHTS, _SPREADS = zip(*_WEIGHTS.values(), strict=True)
_NOISE = 0.04


class Sample(NamedTuple):
    """An answered call."""

    usage: Usage
    opening: int
    """A digest of its system text."""
    resent: int
    """The input tokens of the call that it continues, or 0."""
    style: Style
    shown: Size
    """The size of the output that the answer showed."""
    seconds: float
    length: int
    """The bytes of its request."""
    output_limit: float | None


class UsualOutput(NamedTuple):
    tokens: float
    hidden: float = 0
    """The tokens that are billed and not shown, such as those of reasoning."""
    seconds: float = math.inf


class ModelHabits:
    """How one model counts tokens, how much it writes, and how much of a prompt it finds in its cache."""

    def __init__(self) -> None:
        self._samples: deque[Sample] = deque(maxlen=_MAX_SAMPLES)
        self._measured: deque[tuple[list[float], int]] = deque(maxlen=_MAX_SAMPLES)
        """The features of some calls' requests, each with its input tokens."""
        self._weights: list[float] | None = None
        self._bytes_answered = self._times_measured = 0

    def learn(self, sample: Sample) -> None:
        self._samples.append(sample)

    def samples(self) -> deque[Sample]:
        """A copy, since other threads add to them."""
        return self._samples.copy()

    def wants_to_measure(self, length: int) -> bool:
        """True for a model's first requests, and then for a small share of the bytes, since measuring takes time."""
        self._bytes_answered += length
        is_new = self._times_measured < (_FIRST_SAMPLES if length < _LONG_REQUEST_BYTES else 1)
        if is_wanted := is_new or self._bytes_answered >= _BYTES_FOR_EACH_MEASURED * length:
            self._bytes_answered, self._times_measured = 0, self._times_measured + 1
        return is_wanted

    def learn_ratio(self, size: Size, tokens: int, *, has_tools: bool) -> None:
        self._measured.append(([*_features(size), 1, has_tools], tokens))
        self._weights = None

    def input_tokens(self, size: Size, *, has_tools: bool) -> float:
        return self._tokens([*_features(size), 1, has_tools])

    def tokens(self, size: Size) -> float:
        """The tokens of a text or of some messages, without those that every request has."""
        return self._tokens(_features(size))

    def usual_output(self, style: Style) -> UsualOutput:
        """The mean of the answers in this style. Those in other styles tell only how long a choice is."""
        samples = self.samples()
        if alike := [one for one in samples if one.style == style]:
            tokens = fmean(one.usage.output or 0 for one in alike)
            hidden = fmean(one.usage.reasoning or (one.usage.output or 0) - self.tokens(one.shown) for one in alike)
            return UsualOutput(tokens, max(hidden, 0), fmean(one.seconds for one in alike) or math.inf)
        visible = [((one.usage.output or 0) - (one.usage.reasoning or 0)) / one.style.choices for one in samples]
        return UsualOutput(fmean(visible or [_FIRST_OUTPUT_TOKENS]) * style.choices)

    def with_cache(self, tokens: int, opening: int, resent: int) -> Usage:
        """An input with the cache reads and writes of earlier calls that were like it."""
        alike = [one for one in self.samples() if bool(one.resent) == bool(resent)]
        reads = [(one.usage.cache_read or 0) / (one.resent or 1) for one in alike if resent or one.opening == opening]
        read = min(round(fmean(reads or [0]) * (resent or 1)), tokens)
        uncached = sum((one.usage.input or 0) - (one.usage.cache_read or 0) for one in alike)
        written = round((tokens - read) * min(sum(one.usage.cache_write or 0 for one in alike) / max(uncached, 1), 1))
        for_an_hour = written if alike and alike[-1].usage.cache_write_1h else None
        return Usage(tokens, cache_read=read, cache_write=written, cache_write_1h=for_an_hour)

    def _tokens(self, features: list[float]) -> float:
        weights = self._weights = self._weights or _fitted(self._measured.copy())
        fitted = sum(map(mul, weights, features))
        return fitted if fitted > 0 else sum(map(mul, _FIRST_WEIGHTS, features))


_habits: OrderedDict[tuple[object, ...], ModelHabits] = OrderedDict()


def habits_of(*model: object) -> ModelHabits:
    keep_latest(_habits, model, habits := _habits.get(model) or ModelHabits(), _MAX_MODELS)
    return habits


def forget_habits() -> None:
    _habits.clear()


def _features(size: Size) -> list[float]:
    """The units of `_WEIGHTS` that a text has. The first is fitted to OpenAI's and Anthropic's published tokenizers."""
    typical = 0.79 * size.runs + 0.052 * size.chars + 0.22 * size.digits + 0.09 * size.marks - 0.027 * size.indents
    counts = size.chars, size.digits, size.marks, size.indents, size.extra_bytes, size.messages, size.images
    return [typical + size.extra_bytes / 3, *counts]


def _fitted(samples: Iterable[tuple[list[float], int]]) -> list[float]:
    """Bayesian linear regression. A weight stays near its first value unless the samples show otherwise."""
    weights, indexes = list(_FIRST_WEIGHTS), range(len(_SPREADS))
    covariance = [[_SPREADS[row] ** 2 * (row == column) for column in indexes] for row in indexes]
    for features, tokens in samples:
        gains = [sum(map(mul, row, features)) for row in covariance]
        variance = sum(map(mul, gains, features)) + (_NOISE * tokens + 1) ** 2
        error = tokens - sum(map(mul, weights, features))
        for row, gain in enumerate(gains):
            weights[row] += gain * error / variance
            covariance[row] = [one - gain * other / variance for one, other in zip(covariance[row], gains, strict=True)]
    return weights
