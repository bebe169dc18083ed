"""The smallest parts of a row's bill that have both tokens and a cost. A price must fit each, or it is an average."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from spanledger.ledger.reconciling.lines import Line, TokenKind, sum_amounts
from spanledger.ledger.reconciling.verdicts import OWNER_LABELS, QUANTITY_SLACK, RowComparison

_TERM_LABELS = ("service_tier", "context_window", "product")


class BillPart(NamedTuple):
    tokens: dict[TokenKind, int]
    lines: list[Line]
    may_hide_writes: bool
    """True if the export does not say how much of the input was written to the cache."""


def parts_of(row: RowComparison) -> list[BillPart] | None:
    """Returns None if the costs and the usage are not about the same tokens, or cannot be split in the same way."""
    costs = [line for line in row.cost_lines if line.charge == "model"]
    if row.has_quantities:
        counted = sum_amounts(line.amounts for line in costs).tokens
        if abs(counted - row.billed.tokens) > QUANTITY_SLACK * counted:
            return None
        return [BillPart(one.amounts.tokens_by_kind(), [one], one.amounts.cache_write_tokens is None) for one in costs]

    usage = [line for lines in row.usage_lines.values() for line in lines if line.charge == "model"]
    labels = [name for name in (*OWNER_LABELS, *_TERM_LABELS) if _splits_both(name, costs, usage)]
    tokens: dict[Hashable, Counter[TokenKind]] = defaultdict(Counter)
    lines: dict[Hashable, list[Line]] = defaultdict(list)
    for line in usage:
        tokens[line.premium, *map(line.labels.get, labels)].update(line.amounts.tokens_by_kind())
    for line in costs:
        lines[line.premium, *map(line.labels.get, labels)].append(line)
    if any(key not in tokens and any(line.amounts.cost_usd for line in some) for key, some in lines.items()):
        return None
    if not row.period.rounding and any(counts.total() and key not in lines for key, counts in tokens.items()):
        return None
    if len(tokens) == 1:
        return []  # the row itself is the only part
    if row.billed.cached_input_tokens is None:
        return None
    may_hide_writes = row.billed.cache_write_tokens is None
    if (may_hide_writes and row.recorded.cache_write_tokens) or not all(line.token_kind for line in costs):
        return [BillPart(dict(counts), lines[key], may_hide_writes) for key, counts in tokens.items()]
    return [
        BillPart({kind: count}, [line for line in lines[key] if line.token_kind == kind], False)
        for key, counts in tokens.items()
        for kind, count in counts.items()
    ]


def _splits_both(label: str, costs: list[Line], usage: list[Line]) -> bool:
    """True if the two sides must be paired by this label. The ledger knows tiers and sizes, but no owners."""
    of_costs = {line.labels.get(label) for line in costs}
    if any(label in line.labels for line in usage):
        return of_costs != {None}
    is_named_instead = any(label.removesuffix("_id") in line.labels for line in usage)  # as in Anthropic's Console
    return label in OWNER_LABELS and len(of_costs) > 1 and not is_named_instead
