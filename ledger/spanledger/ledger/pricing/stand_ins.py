"""The listed model whose rates budgets charge for a model that has no price. The ledger's cost stays unknown."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from genai_prices.types import ModelInfo, Provider, TieredPrices

from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing import sellers
from spanledger.ledger.pricing.catalogue import PriceTable
from spanledger.ledger.pricing.terms import CallTerms, Sale

_WORD, _VERSION = re.compile(r"\d+b\b|[a-z]+"), re.compile(r"(\d{1,2})(?:-(\d)\b)?")
_NOT_TEXT = re.compile(r"image|audio|realtime|transcribe|tts")


class _Candidate(NamedTuple):
    usd_per_mtok: Decimal
    name: str


def stand_in_for(table: PriceTable, terms: CallTerms, is_embedding: bool) -> CallTerms | None:
    """The same terms with the seller's nearest model, or None if the seller is not known.

    The nearest shares most words of its name, then has the closest version, then costs most. If no name is alike, it
    is the model in the middle of the seller's list.
    """
    sale = Sale(table, terms)
    name = model_name(sale.sold_as).family
    if sale.subscription or not (seller := _seller_of(table, sale, name)):
        return None
    lists = [seller, *(one for one in table.providers if one.id in (seller.fallback_model_providers or ()))]
    listed = sorted(filter(None, (_candidate(model, is_embedding) for one in lists for model in one.models)))
    listed = [one for one in listed if set(_NOT_TEXT.findall(one.name)) <= set(_NOT_TEXT.findall(name))]
    if not listed:
        return None
    nearest = max(listed, key=lambda one: (*_likeness(name, model_name(one.name).family), one))
    if not _likeness(name, model_name(nearest.name).family)[0]:
        nearest = listed[len(listed) // 2]
    return terms._replace(provider=seller.id, response_model=nearest.name, request_model=None)


def _seller_of(table: PriceTable, sale: Sale, name: str) -> Provider | None:
    if sale.is_at_sellers_api:
        return sale.host_of
    if sale.named and not (sale.terms.host and sale.names_only_a_client):
        return sale.named
    # Any other host may run a model of its own for nothing, unless it is one that only its maker has.
    makers = filter(None, map(table.find_provider, sellers.MAKERS_OF_CLOSED_MODELS))
    matching = (one for one in makers if one.model_match and one.model_match.is_match(name))
    return next((one for one in matching if not sellers.can_run_anywhere(one.id, name)), None)


def _candidate(model: ModelInfo, is_embedding: bool) -> _Candidate | None:
    prices = model.get_prices(datetime.now(UTC))
    usd_in, usd_out = map(_base_rate, (prices.input_mtok, prices.output_mtok))
    is_of_kind = "embed" in model.id.lower() if is_embedding else usd_out
    is_plain = not model_name(model.id).is_fine_tune and model.is_match(model.id)
    return _Candidate(usd_in + usd_out, model.id) if usd_in and is_of_kind and is_plain else None


def _base_rate(rate: Decimal | TieredPrices | None) -> Decimal:
    return rate.base if isinstance(rate, TieredPrices) else rate or Decimal()


def _likeness(name: str, other: str) -> tuple[float, float]:
    words, others = set(_WORD.findall(name)), set(_WORD.findall(other))
    return len(words & others) / max(len(words | others), 1), -abs(_version(name) - _version(other))


def _version(name: str) -> float:
    return float(f"{found[1]}.{found[2] or 0}") if (found := _VERSION.search(name)) else 0
