"""One price entry, resolved once and then applied in integer arithmetic."""

import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from spanledger.ledger.facts import Usage
from spanledger.ledger.text import int_digest

TOKEN_RATES = (
    "input_mtok",
    "output_mtok",
    "cache_read_mtok",
    "cache_write_mtok",
    "cache_write_1h_mtok",
    "output_reasoning_mtok",
)
_SCALE = 10**18  # some rates have 18 decimals
_HALF = _SCALE // 2

Charge = tuple[int, int, int]
"""Nano-dollars: the cost, its share for input, and how much more it would be with no cache (writes cost extra)."""


def _scaled(usd: Decimal, per: int) -> int:
    return int(usd * _SCALE) * 10**9 // per


class Rates:
    """Dollars per million tokens, under genai-prices' names. A part without a rate is charged at its total's."""

    def __init__(self, rates: Mapping[str, Decimal], description: Mapping[str, Any]) -> None:
        def rate(name: str, parent: int = 0) -> int:
            return _scaled(rates[name], 10**6) if name in rates else parent

        self._input = rate("input_mtok")
        self._output = rate("output_mtok")
        self._read = rate("cache_read_mtok", self._input)
        self._write = rate("cache_write_mtok", self._input)
        self._write_1h = rate("cache_write_1h_mtok", self._write)
        self._reasoning = rate("output_reasoning_mtok", self._output)
        self._request = _scaled(rates.get("requests_kcount", Decimal(0)), 1000)
        self.depends_on_cache_reads = self._read != self._input
        self.depends_on_cache_writes = self._write != self._input
        self.entry = json.dumps({**description, "rates": {name: float(usd) for name, usd in sorted(rates.items())}})
        self.entry_id = int_digest(self.entry)

    def charge(self, usage: Usage) -> Charge:
        read, written, reasoning = usage.cache_read or 0, usage.cache_write or 0, usage.reasoning or 0
        saving = read * (self._input - self._read)
        if written:
            written_1h = min(usage.cache_write_1h or 0, written)
            saving += (written - written_1h) * (self._input - self._write) + written_1h * (self._input - self._write_1h)
        for_input = max(usage.input or 0, read + written) * self._input - saving
        for_output = max((usage.output or 0) - reasoning, 0) * self._output + reasoning * self._reasoning
        return (
            (for_input + for_output + self._request + _HALF) // _SCALE,
            (for_input + _HALF) // _SCALE,
            (saving + _HALF) // _SCALE,
        )
