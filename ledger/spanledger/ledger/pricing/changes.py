"""Changing the user's prices, and saying what changed."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import NamedTuple

from spanledger.ledger.errors import BadInput, NotFound
from spanledger.ledger.pricing.own_prices import LISTED, Coverage, OwnPrice
from spanledger.ledger.pricing.price_file import EntryFields, KeySpelling, coverage_of, entry_of, fields_of
from spanledger.ledger.pricing.rates import RATE_NAMES, is_whole_price


class PriceChange(NamedTuple):
    covers: Coverage
    old: OwnPrice | None
    new: OwnPrice | None


def changes_between(before: Iterable[OwnPrice], after: Iterable[OwnPrice]) -> list[PriceChange]:
    old, new = ({entry.covers: entry for entry in entries} for entries in (before, after))
    pairs = (PriceChange(covers, old.get(covers), new.get(covers)) for covers in old | new)
    return [change for change in pairs if change.old != change.new]


def first_day_of(changes: Iterable[PriceChange]) -> date | None:
    """Returns the first day that the changes affect, or None if one reaches back without limit."""
    first = min((change.covers.since or date.min for change in changes), default=date.min)
    return None if first == date.min else first


def with_entries(stored: Iterable[OwnPrice], given: Iterable[OwnPrice]) -> list[OwnPrice]:
    return list({entry.covers: entry for entry in (*stored, *given)}.values())


def with_fields(stored: Sequence[OwnPrice], fields: EntryFields, named: KeySpelling) -> list[OwnPrice]:
    """Sets an entry's fields. A stored entry of the same coverage keeps those that can stand beside the new ones."""
    covers = coverage_of(fields, named)
    before = next((entry for entry in stored if entry.covers == covers), OwnPrice(covers))
    old, fitting = fields_of(before), ("same_as", "discount", LISTED, *before.fees)
    if fields.get("free"):
        fitting = ()
    elif is_whole_price(fields.keys() & RATE_NAMES) or (
        before.rates and not fields.keys() & {"same_as", "discount", LISTED}
    ):
        fitting = RATE_NAMES
    return with_entries(stored, [entry_of({key: old[key] for key in fitting if key in old} | dict(fields), named)])


def without_entries(stored: Sequence[OwnPrice], wanted: Coverage, *, every_match: bool) -> list[OwnPrice]:
    """Removes the entry, or with `every_match` each entry, that has all that `wanted` names."""
    matches = [
        entry for entry in stored if all(part in (None, own) for part, own in zip(wanted, entry.covers, strict=True))
    ]
    if not matches:
        raise NotFound(f"No stored entry is for {wanted}. `spanledger prices show` lists them.")
    if not every_match:
        matches = [entry for entry in matches if entry.covers == wanted] or matches
    if len(matches) > 1 and not every_match:
        listed = "".join(f"\n  {entry}" for entry in matches)
        raise BadInput(f"Several entries match, so none was removed. Name one fully, or pass --all.{listed}")
    gone = {entry.covers for entry in matches}
    return [entry for entry in stored if entry.covers not in gone]


def outranking(entry: OwnPrice, stored: Iterable[OwnPrice]) -> list[OwnPrice]:
    """Returns the entries that take some of this one's calls. One with only `same_as` takes none from a discount."""
    return [
        other
        for other in stored
        if other.covers.rank < entry.covers.rank and other.covers.overlaps(entry.covers)
        if other.sets_the_price and entry.sets_the_price
        if other.rates is not None or other.discount_pct is not None or entry.discount_pct is None
    ]
