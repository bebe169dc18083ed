"""The units that are billed, under genai-prices' names, and applying one set of rates in integer arithmetic."""

import json
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from genai_prices.data_units import unit_data

from spanledger.ledger.facts import Usage
from spanledger.ledger.pricing.sellers import FEE_UNITS
from spanledger.ledger.text import int_digest
from spanledger.ledger.usage_arithmetic import SEARCH_CONTEXT, TOOL_PROMPT, UNKNOWN_TOOL

MODALITIES = ("audio", "image", "video")

_SEPARATE_UNITS = {
    name: (str(unit["price_key"]), int(unit["per"]))
    for name, unit in unit_data.items()
    if "token" not in name and name != "requests"
} | {unit: (f"{unit}_kcount", 1000) for unit in ("images", UNKNOWN_TOOL, *FEE_UNITS)}
"""The units that are not tokens, each with the name of its rate and the count that the rate is for."""

MAIN_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
_TOKEN_RATES = (
    *MAIN_RATES,
    "cache_write_1h_mtok",
    "cache_write_12h_mtok",
    "output_reasoning_mtok",
    "output_citation_mtok",
    *(f"{side}_{modality}_mtok" for modality in MODALITIES for side in ("input", "output")),
    *(f"cache_{modality}_read_mtok" for modality in MODALITIES),
)
RATE_NAMES = (*_TOKEN_RATES, *(rate for rate, _ in _SEPARATE_UNITS.values()), "requests_kcount")
MAX_RATE = 1_000_000
ROUTER_FEE = "router_input_mtok"

_SCALE = 10**18  # some rates have 18 decimals
_HALF = _SCALE // 2

_CostParts = tuple[int, int, int]
"""In nano-dollars: the cost, its share for input, and what the cache saved, which writes can make negative."""


class Rates:
    """Dollars for each unit, under genai-prices' names. Tokens with no rate of their own get the plain one."""

    def __init__(self, rates: Mapping[str, Decimal], description: Mapping[str, Any]) -> None:
        def rate(name: str, parent: int = 0) -> int:
            return _scaled(rates[name], 10**6) if name in rates else parent

        self.names = frozenset(rates)
        self._input = rate("input_mtok")
        self._output = rate("output_mtok")
        self._read = rate("cache_read_mtok", self._input)
        self._write = rate("cache_write_mtok", self._input)
        self._write_1h = rate("cache_write_1h_mtok", self._write)
        self._reasoning = rate("output_reasoning_mtok", self._output)
        self._router_fee = rate(ROUTER_FEE)
        self._request = _scaled(rates.get("requests_kcount", Decimal(0)), 1000)
        # What each unit costs on top of the plain tokens.
        self._on_top = {
            unit: _scaled(rates[name], per) for unit, (name, per) in _SEPARATE_UNITS.items() if name in rates
        }
        self._on_top["output_citation_tokens"] = rate("output_citation_mtok", self._output) - self._output
        self._on_top[TOOL_PROMPT], self._on_top[SEARCH_CONTEXT] = 0, -self._input
        if "cache_write_12h_mtok" in rates:
            self._on_top["cache_write_12h_tokens"] = rate("cache_write_12h_mtok") - self._write
        for modality in MODALITIES:
            fresh = rate(f"input_{modality}_mtok", self._input)
            cached = rate(f"cache_{modality}_read_mtok", self._read if "cache_read_mtok" in rates else fresh)
            self._on_top[f"input_{modality}_tokens"] = fresh - self._input
            self._on_top[f"cache_{modality}_read_tokens"] = (cached - self._read) - (fresh - self._input)
            self._on_top[f"output_{modality}_tokens"] = rate(f"output_{modality}_mtok", self._output) - self._output
        self.is_free = not rates
        self.counts_tokens = "input_mtok" in rates or "output_mtok" in rates
        self.bills_other_units = not (self.counts_tokens or self.is_free)
        """It bills by the character or the second, so a count of tokens says nothing of the cost."""
        self.lacks_cache_read = bool(self._input) and "cache_read_mtok" not in rates
        self.depends_on_cache_reads = self._read != self._input
        self.depends_on_cache_writes = self._write != self._input
        self.depends_on_cache_lifetime = self._write_1h != self._write
        self.entry = json.dumps({**description, "rates": {name: float(usd) for name, usd in sorted(rates.items())}})
        self.entry_id = int_digest(self.entry)

    def knows(self, unit: str) -> bool:
        return self.is_free or unit in self._on_top

    def depends_on(self, unit: str) -> bool:
        return bool(self._on_top.get(unit))

    def used_by(self, usage: Usage) -> list[str]:
        """Returns the names of the rates that this usage is charged at, beside the main ones."""
        counts = {"cache_write_1h_mtok": usage.cache_write_1h, "output_reasoning_mtok": usage.reasoning}
        used = ("requests_kcount", *filter(counts.get, counts), *map(rate_of, usage.units or ()))
        return [name for name in used if name and name in self.names]

    def charge(self, usage: Usage) -> _CostParts:
        read, written, reasoning = usage.cache_read or 0, usage.cache_write or 0, usage.reasoning or 0
        saving = read * (self._input - self._read)
        if written:
            written_1h = min(usage.cache_write_1h or 0, written)
            saving += (written - written_1h) * (self._input - self._write) + written_1h * (self._input - self._write_1h)
        for_input = max(usage.input or 0, read + written) * (self._input + self._router_fee) - saving
        for_the_rest = max((usage.output or 0) - reasoning, 0) * self._output + reasoning * self._reasoning
        for unit, count in usage.units.items() if usage.units else ():
            extra = round(count * 1000) * self._on_top.get(unit, 0) // 1000  # seconds come in fractions
            if unit.startswith(("input_", "cache_")):
                for_input += extra
                saving -= extra if unit.startswith("cache_") else 0
            else:
                for_the_rest += extra
        cost, for_input = for_input + for_the_rest + self._request + _HALF, for_input + _HALF
        return (
            cost // _SCALE if cost > 0 else 0,
            for_input // _SCALE if for_input > 0 else 0,
            (saving + _HALF) // _SCALE if saving else 0,
        )


def rate_of(unit: str) -> str | None:
    """Returns the name of a unit's rate, or None if no rate can be given for it."""
    name = _SEPARATE_UNITS[unit][0] if unit in _SEPARATE_UNITS else unit.replace("_tokens", "_mtok")
    return name if name in RATE_NAMES else None


def is_whole_price(names: Iterable[str]) -> bool:
    """Whether rates say what a model's work costs: by the token, or like a speech model by the character or hour."""
    return any(name in ("input_mtok", "output_mtok") or not name.endswith(("_mtok", "_kcount")) for name in names)


def _scaled(usd: Decimal, per: int) -> int:
    return int(usd * _SCALE) * 10**9 // per
