"""Finding the user's entries that cover a call."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date

from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing.catalogue import Listing, find_provider
from spanledger.ledger.pricing.entries import STANDARD_TIER, Coverage, OwnPrice
from spanledger.ledger.pricing.terms import CallTerms

_NS_PER_DAY = 86_400 * 10**9
_EPOCH = date(1970, 1, 1)


class OwnPrices:
    def __init__(self, entries: Sequence[OwnPrice]) -> None:
        self._by_model: dict[str | None, list[OwnPrice]] = defaultdict(list)
        for entry in entries:
            self._by_model[entry.covers.model].append(entry)
        changes = {day for entry in entries for day in (entry.covers.since, entry.covers.until) if day}
        self._first_days = [date.min, *sorted(changes)]
        self._changes_ns = [(day - _EPOCH).days * _NS_PER_DAY for day in self._first_days[1:]]

    def period_of(self, time_ns: int) -> date:
        """The first day of the stretch around a time in which no entry begins or ends."""
        return self._first_days[bisect_right(self._changes_ns, time_ns)]

    def naming(self, models: Iterable[str]) -> list[OwnPrice]:
        """Whatever else they are limited to. Those of the fullest spelling come first."""
        unprefixed = (name for model in models for _, name in model_name(model).routes)
        spellings = (one for name in unprefixed for one in (name, model_name(name).alias))
        return [entry for name in dict.fromkeys(spellings) for entry in self._by_model.get(name, ())]

    def covering(
        self, models: Iterable[str], seller: str | None, listing: Listing | None, terms: CallTerms, day: date
    ) -> list[OwnPrice]:
        """The one that takes precedence comes first."""
        vendor = _vendor(seller, listing)
        found = [entry for entry in self.naming(models) if entry.covers.provider in (None, seller, vendor)]
        for entry in self._by_model.get(None, ()):
            if entry.covers.provider in (None, vendor) or (entry.covers.provider == seller != "openai"):
                found.append(entry)
        found = [entry for entry in found if _admits(entry.covers, terms, day)]
        return sorted(found, key=lambda entry: entry.covers.rank)


def _vendor(seller: str | None, listing: Listing | None) -> str | None:
    """Whose list prices the call. Any compatible client says that it calls OpenAI."""
    return listing.provider.id if listing and (seller == "openai" or not find_provider(seller)) else seller


def _admits(covers: Coverage, terms: CallTerms, day: date) -> bool:
    return (
        covers.holds_on(day)
        and covers.tier in (None, terms.special_tier or STANDARD_TIER)
        and (covers.host is None or covers.host.strip("[]") == terms.host)
    )
