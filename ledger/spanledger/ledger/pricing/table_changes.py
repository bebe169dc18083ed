"""How two versions of the price table differ, and which is the older. A table carries no date that would say."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from spanledger.ledger.pricing.catalogue import PriceTable
from spanledger.ledger.pricing.published import as_published
from spanledger.ledger.text import int_digest


class TableChanges(NamedTuple):
    """Each list holds names of the form `MODEL at PROVIDER`."""

    added: list[str]
    removed: list[str]
    repriced: list[str]
    rematched: list[str]
    """The models whose rates are the same, but which answer to other names."""
    gained: list[str]
    """The new models and dated prices."""
    lost: list[str]
    """The dated prices that are gone, and the models that are gone without having been deprecated."""
    old_digest: int
    new_digest: int

    def __str__(self) -> str:
        return " ".join(f"{title}: {len(names):,}." for title, names in self.by_kind().items())

    def by_kind(self) -> dict[str, list[str]]:
        kinds = {
            "Models with other rates": self.repriced,
            "Models with other names": self.rematched,
            "New models": self.added,
            "Models no longer listed": self.removed,
        }
        return {title: names for title, names in kinds.items() if names}

    @property
    def is_empty(self) -> bool:
        return self.old_digest == self.new_digest

    def why_older(self, replaced_digests: Collection[int]) -> str | None:
        """Says why the new table seems to be the older of the two, or None if it does not.

        Published tables drop a model now and then, but gain far more. A changed rate shows no direction by itself.
        """
        if len(self.lost) > len(self.gained):
            return (
                f"It lacks {len(self.lost):,} of that one's models and dated prices, such as {self.lost[0]},"
                f" and adds {len(self.gained):,}."
            )
        if self.new_digest in replaced_digests and not self.is_empty:
            return "This ledger has had the same prices before, and has replaced them since."
        return None


def compare_tables(old: PriceTable, new: PriceTable) -> TableChanges:
    before, after = _models_of(old), _models_of(new)
    kept = [name for name in after if name in before]
    added, removed = [name for name in after if name not in before], [name for name in before if name not in after]
    repriced = [name for name in kept if before[name].prices != after[name].prices]

    def dated_prices_only_in(one: dict[str, _Model], other: dict[str, _Model]) -> list[str]:
        return [
            f"the price of {name} from {day}" for name in repriced for day in sorted(one[name].days - other[name].days)
        ]

    return TableChanges(
        added,
        removed,
        repriced,
        [name for name in kept if before[name].match != after[name].match and name not in repriced],
        gained=added + dated_prices_only_in(after, before),
        lost=[name for name in removed if not before[name].is_deprecated] + dated_prices_only_in(before, after),
        old_digest=_digest_of(before),
        new_digest=_digest_of(after),
    )


class _Model(NamedTuple):
    match: Any
    prices: Any
    days: set[str]
    """The days on which one of its prices starts."""
    is_deprecated: bool


def _models_of(table: PriceTable) -> dict[str, _Model]:
    models = {}
    for provider in table.providers:
        for model in provider.models:
            prices, variants = as_published(model.prices), as_published(model.price_variants or [])
            conditional = [*(prices if isinstance(prices, list) else ()), *variants]
            days = {day for one in conditional if (day := one.get("constraint", {}).get("start_date"))}
            found = _Model(as_published(model.match), (prices or {}, variants), days, bool(model.deprecated))
            models[f"{model.id} at {provider.id}"] = found
    return models


def _digest_of(models: dict[str, _Model]) -> int:
    return int_digest(json.dumps({name: (one.match, one.prices) for name, one in models.items()}, sort_keys=True))
