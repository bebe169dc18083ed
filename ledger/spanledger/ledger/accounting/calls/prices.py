"""The price of a model call and of each of its passes. The ledger and the budgets share it."""

from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct

from spanledger.ledger.accounting.calls.sightings import usage_of
from spanledger.ledger.facts import ExtraPass, ModelCallFact
from spanledger.ledger.pricing.book import PriceBook, Priced
from spanledger.ledger.pricing.terms import CallTerms

_terms_of = lru_cache(maxsize=1024)(CallTerms)  # finding one is quicker than making it


class PricedCall(Struct, gc=False):
    answer: Priced | None
    passes: list[tuple[ExtraPass, Priced | None]]
    """Each has its own model's rates, and is held against a long-context threshold by itself."""

    @property
    def is_stated(self) -> bool:
        """The seller's charge then covers the passes, and they have no price of their own."""
        return self.answer is not None and self.answer.is_stated

    @property
    def parts(self) -> list[Priced | None]:
        return [self.answer] if self.is_stated else [self.answer, *(priced for _, priced in self.passes)]


def price_call(
    model_call: ModelCallFact, prices: PriceBook, start_ns: int, other_names: Iterable[str] = ()
) -> PricedCall:
    """`other_names` are what the call's other spans call its model."""
    terms = _terms_of(
        model_call.provider,
        model_call.response_model,
        model_call.request_model,
        model_call.service_tier,
        model_call.host,
        model_call.region,
    )
    if other_names:
        terms = _renamed(terms, model_call, prices, start_ns, other_names)
    call = PricedCall(prices.price(terms, usage_of(model_call), start_ns, model_call.charge_nanos), [])
    for extra in model_call.passes or ():
        own = terms._replace(response_model=extra.model, request_model=None) if extra.model else terms
        call.passes.append((extra, None if call.is_stated else prices.price(own, extra.usage, start_ns)))
    return call


def _renamed(
    terms: CallTerms, model_call: ModelCallFact, prices: PriceBook, start_ns: int, other_names: Iterable[str]
) -> CallTerms:
    """The application's name for a model counts where the price file has it, or the provider's name has no price."""
    for name in other_names:
        if name in (model_call.response_model, model_call.request_model):
            continue
        renamed = terms._replace(request_model=name)
        best, other = prices.tariff(terms, start_ns), prices.tariff(renamed, start_ns)
        if other and (best is None or (other.is_named, other.is_own) > (best.is_named, best.is_own)):
            terms = renamed
    return terms
