"""Which of the ledger's models the names in a bill stand for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing.catalogue import find_listing

_OPENAI_REPORTS = (
    (re.compile(r"embedding"), "embeddings"),
    (re.compile(r"moderation"), "moderations"),
    (re.compile(r"whisper|transcribe"), "audio_transcriptions"),
    (re.compile(r"\btts\b"), "audio_speeches"),
    (re.compile(r"dall.e|gpt-image"), "images"),
    (re.compile(r"^sora"), "videos"),
)


class BilledModel(NamedTuple):
    """A bill names only the base of a fine-tune, and OpenRouter's leaves out a variant such as `:nitro`."""

    family: str
    snapshot: str | None = None


def billed_model(model: str) -> BilledModel:
    name = model_name(model)
    return BilledModel(name.family, name.snapshot)


def matched(
    provider: str, billed: Iterable[str], held: Iterable[str], priced_as: Mapping[str, str]
) -> dict[str, BilledModel]:
    """A key for each name of the export and of the ledger. `priced_as` gives the model behind a user's alias.

    Snapshots of a model are kept apart only if every name says which one it is.
    """
    names = {name: billed_model(name) for name in billed}
    of_ledger = {name: billed_model(name) for name in held}
    families, held_families = ({name.family for name in side.values()} for side in (names, of_ledger))
    # Two names that are left over are one model if the price list has them in one entry.
    left_over = {listed_as(provider, name): key for name, key in names.items() if key.family not in held_families}
    for name, key in of_ledger.items():
        if key.family not in families:
            real = priced_as.get(name, name)
            if model_name(real).family in families:
                key = BilledModel(model_name(real).family)
            elif (entry := listed_as(provider, real)) and entry in left_over:
                key = BilledModel(left_over[entry].family)
        names[name] = key
    snapshots = defaultdict(set)
    for family, snapshot in names.values():
        snapshots[family].add(snapshot)
    return {name: BilledModel(key.family) if None in snapshots[key.family] else key for name, key in names.items()}


@lru_cache(maxsize=8192)
def listed_as(provider: str, model: str) -> str | None:
    """Its entry in the price list."""
    listing = find_listing(provider, model) or find_listing(provider, model_name(model).family)
    return listing.model.id if listing else None


def openai_report_of(model: str) -> str:
    """OpenAI has a usage report for each kind of model."""
    return next((report for pattern, report in _OPENAI_REPORTS if pattern.search(model.lower())), "completions")
