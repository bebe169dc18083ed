"""Sums over calls. A sum over nothing reported stays unknown."""

from msgspec import Struct
from msgspec.structs import astuple

from spanledger.ledger.accounting.calls import Call

MAX_NANOS = 2**63 - 1


class Totals(Struct, gc=False):
    """Field names are column names."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_nanos: int | None = None
    cache_saving_nanos: int = 0
    llm_step_count: int = 0
    failed_llm_step_count: int = 0
    tool_call_count: int = 0
    calls_without_usage: int = 0
    cut_off_calls: int = 0
    unpriced_calls: int = 0
    calls_without_cache_detail: int = 0
    calls_priced_by_name: int = 0

    @property
    def total_tokens(self) -> int | None:
        if self.input_tokens is None and self.output_tokens is None:
            return None
        return (self.input_tokens or 0) + (self.output_tokens or 0)

    def add_model_call(self, call: Call) -> None:
        usage = call.usage
        if usage.input is not None:
            self.input_tokens = (self.input_tokens or 0) + usage.input
        if usage.output is not None:
            self.output_tokens = (self.output_tokens or 0) + usage.output
        if usage.cache_read is not None:
            self.cached_input_tokens = (self.cached_input_tokens or 0) + usage.cache_read
        if usage.cache_write is not None:
            self.cache_write_tokens = (self.cache_write_tokens or 0) + usage.cache_write
        if usage.reasoning is not None:
            self.reasoning_tokens = (self.reasoning_tokens or 0) + usage.reasoning
        if call.cost_nanos is not None:
            self.cost_nanos = min((self.cost_nanos or 0) + call.cost_nanos, MAX_NANOS)
            self.cache_saving_nanos = _clamped(self.cache_saving_nanos + call.cache_saving_nanos)
        if call.status == "answered":
            self.llm_step_count += 1
        else:
            self.failed_llm_step_count += 1
            self.cut_off_calls += call.status == "cut_off"
        self.calls_without_usage += call.without_usage
        self.unpriced_calls += call.unpriced
        self.calls_without_cache_detail += call.without_cache_detail
        self.calls_priced_by_name += call.priced_by_name


def sum_of(parts: list[Totals]) -> Totals:
    if not parts:
        return Totals()
    sums = list(astuple(parts[0]))
    for part in parts[1:]:
        for index, value in enumerate(astuple(part)):
            if value or (value == 0 and sums[index] is None):
                sums[index] = _clamped((sums[index] or 0) + value)
    return Totals(*sums)


def _clamped(value: int) -> int:
    return value if -MAX_NANOS <= value <= MAX_NANOS else MAX_NANOS if value > 0 else -MAX_NANOS
