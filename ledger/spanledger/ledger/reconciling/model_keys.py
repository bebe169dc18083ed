"""Telling which names in an export and in the ledger are of the same model."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing.catalogue import PriceTable


class ModelKey(NamedTuple):
    """A model, as precisely as bills name it. They give only a fine-tune's base, and no variant such as `:nitro`."""

    family: str
    snapshot: str | None = None


def match_model_names(
    provider: str, billed: Iterable[str], recorded: Iterable[str], priced_as: Mapping[str, str], table: PriceTable
) -> dict[str, ModelKey]:
    """Give each name in the export and in the ledger a key, which is equal for names of the same model.

    Snapshots of a model are kept apart only if every name says which one it is. `priced_as` gives the model behind a
    user's alias.
    """
    names = {name: model_key(name) for name in billed}
    of_ledger = {name: model_key(name) for name in recorded}
    families, recorded_families = ({name.family for name in side.values()} for side in (names, of_ledger))
    # Two names that are left over are one model if the price list has them in one entry.
    left_over = {
        price_list_id(table, provider, name): key for name, key in names.items() if key.family not in recorded_families
    }
    for name, key in of_ledger.items():
        if key.family not in families:
            real = priced_as.get(name, name)
            if model_name(real).family in families:
                key = ModelKey(model_name(real).family)
            elif (listing_id := price_list_id(table, provider, real)) and listing_id in left_over:
                key = ModelKey(left_over[listing_id].family)
        names[name] = key
    snapshots = defaultdict(set)
    for family, snapshot in names.values():
        snapshots[family].add(snapshot)
    return {name: ModelKey(key.family) if None in snapshots[key.family] else key for name, key in names.items()}


@lru_cache(maxsize=8192)
def price_list_id(table: PriceTable, provider: str, model: str) -> str | None:
    """The id of the model's entry in the price list, if it has one."""
    listing = table.find_listing(provider, model) or table.find_listing(provider, model_name(model).family)
    return listing.model.id if listing else None


def model_key(model: str) -> ModelKey:
    name = model_name(model)
    return ModelKey(name.family, name.snapshot)
