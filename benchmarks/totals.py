"""The check that what was timed was also right."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple
from typing import Any

from tests.support.load import Totals

# OpenAI's published rates for gpt-5-mini, in nano-dollars a token, so that no code of the ledger's prices the bill.
_INPUT_RATE, _CACHED_INPUT_RATE, _OUTPUT_RATE = 250, 25, 2_000


class WrongTotals(Exception):
    pass


def added(parts: Iterable[Totals]) -> Totals:
    return Totals(*map(sum, zip(*map(astuple, parts), strict=True)))


def cost_nano_usd(totals: Totals) -> int:
    uncached = totals.input_tokens - totals.cache_read_tokens
    return uncached * _INPUT_RATE + totals.cache_read_tokens * _CACHED_INPUT_RATE + totals.output_tokens * _OUTPUT_RATE


def check_equal(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise WrongTotals(f"{what}: found {found}, expected {expected}")


def check_spend(found: Mapping[str, Any], totals: Totals) -> None:
    """Tokens, both counts and the cost, under the API's names."""
    expected = {
        "total_input_tokens": totals.input_tokens,
        "total_output_tokens": totals.output_tokens,
        "cached_input_tokens": totals.cache_read_tokens,
        "llm_step_count": totals.llm_calls,
        "tool_call_count": totals.tool_calls,
    }
    check_equal("tokens and counts", {name: found[name] for name in expected}, expected)
    check_equal("nano-dollars", round((found["estimated_cost_usd"] or 0) * 1e9), cost_nano_usd(totals))


def check_summary(summary: Mapping[str, Any], totals: Totals) -> None:
    """For a run that has arrived whole, with one task a trace."""
    check_spend(summary, totals)
    check_equal("tasks", summary["task_count"], totals.traces)
    check_equal(f"complete, with gaps {summary['gaps']}", summary["complete"], True)
