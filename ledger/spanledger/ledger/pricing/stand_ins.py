"""The listed model whose rates budgets charge for a model that has no price. The ledger's cost stays unknown."""

import re
from decimal import Decimal
from typing import NamedTuple

from genai_prices.types import ModelInfo, Provider, TieredPrices

from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing import sellers
from spanledger.ledger.pricing.catalogue import PriceTable
from spanledger.ledger.pricing.terms import CallTerms, Sale

_WORD, _VERSION = re.compile(r"\d+b\b|[a-z]+"), re.compile(r"(\d{1,2})(?:-(\d)\b)?")
_KIND = re.compile(r"embed|image|audio|realtime|transcribe|tts|moderation")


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
    candidates = filter(None, (_candidate(model) for one in lists for model in one.models))
    kinds = set(_KIND.findall(f"{name} {'embed' * is_embedding}"))
    listed = sorted(one for one in candidates if set(_KIND.findall(one.name)) <= kinds)
    listed = [one for one in listed if "embed" in one.name] if is_embedding else listed
    if not listed:
        return None
    nearest = max(listed, key=lambda one: (*_likeness(name, model_name(one.name).family), one))
    if not _likeness(name, model_name(nearest.name).family)[0]:
        by_token = [one for one in listed if one.usd_per_mtok] or listed
        nearest = by_token[len(by_token) // 2]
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


def _candidate(model: ModelInfo) -> _Candidate | None:
    prices = model.prices[-1].prices if isinstance(model.prices, list) else model.prices
    if not any(vars(prices).values()) or model_name(model.id).is_fine_tune or not model.is_match(model.id):
        return None
    return _Candidate(_base_rate(prices.input_mtok) + _base_rate(prices.output_mtok), model.id)


def _base_rate(rate: Decimal | TieredPrices | None) -> Decimal:
    return rate.base if isinstance(rate, TieredPrices) else rate or Decimal()


def _likeness(name: str, other: str) -> tuple[float, float]:
    words, others = set(_WORD.findall(name)), set(_WORD.findall(other))
    return len(words & others) / max(len(words | others), 1), -abs(_version(name) - _version(other))


def _version(name: str) -> float:
    return float(f"{found[1]}.{found[2] or 0}") if (found := _VERSION.search(name)) else 0
