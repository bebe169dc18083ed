"""The commands that set a price which the bill proves.

They are first tried on a copy of the price book, where they must price all the compared calls and no others.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import NamedTuple

from spanledger.ledger.errors import BadInput
from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.changes import with_fields
from spanledger.ledger.pricing.own_prices import OwnPrice, plain_number
from spanledger.ledger.pricing.price_file import PriceFile, coverage_of
from spanledger.ledger.pricing.rates import RATE_NAMES
from spanledger.ledger.pricing.terms import CallTerms
from spanledger.ledger.reconciling.implied_prices import Doubt, ImpliedPrice
from spanledger.ledger.reconciling.ledger_side import NS_PER_S, LedgerSide
from spanledger.ledger.reconciling.lines import datetime_of
from spanledger.ledger.reconciling.verdicts import RowComparison
from spanledger.ledger.reports.advice import ShellCommands

_OTHER_CALLS = "it would also price calls that were not compared"
_SAMPLED = (
    "The ledger is large, so the commands were tried on a sample of its calls. Reconcile again after them, to see that"
    " no other model has changed."
)


class PriceAdvice(NamedTuple):
    commands: list[str]
    remark: str | None = None
    """Why there is no command, or else what was not checked."""


def price_advice(
    implied: Mapping[RowComparison, ImpliedPrice | Doubt], ledger: LedgerSide, commands: ShellCommands
) -> dict[RowComparison, PriceAdvice]:
    """The days that share an entry share its advice, since an obstacle on one of them stands against the entry."""
    runs: dict[object, dict[RowComparison, ImpliedPrice]] = defaultdict(dict)
    for row, price in implied.items():
        if isinstance(price, ImpliedPrice):
            runs[row.period.provider, price.since, price.until, frozenset(row.recorded_models)][row] = price
    return {row: one for run in runs.values() for one in [_advice(run, ledger, commands)] for row in run}


def _advice(run: dict[RowComparison, ImpliedPrice], ledger: LedgerSide, commands: ShellCommands) -> PriceAdvice:
    row, price = next(iter(run.items()))
    # An entry for a model covers its dated snapshots too.
    aliases = {name: model_name(name).alias for name in row.recorded_models if name}
    names = sorted(name for name, alias in aliases.items() if alias == name or alias not in aliases)
    used = (entry for one in run for entry in ledger.prices_used(one.period, one.recorded_models))
    if not names or any(entry["source"] == "seller" for entry in used):
        return PriceAdvice([])
    fields = _fields(price, row.period.provider)
    try:
        trial = _Trial(ledger, names, fields)
        obstacle = next((found for one in run.items() for found in trial.obstacles(*one)), None)
    except BadInput as error:
        obstacle = f"`spanledger prices set` would refuse it: {error}"
    if obstacle:
        return PriceAdvice([], f"No command is given, since {obstacle}.")
    lines = [*(commands.set_price(name, fields) for name in names), commands.rebuild(datetime_of(price.since).date())]
    return PriceAdvice(lines, None if ledger.terms_of_calls[1] else _SAMPLED)


def _fields(price: ImpliedPrice, provider: str) -> dict[str, object]:
    days = {"from": datetime_of(price.since).date(), "until": datetime_of(price.until).date()}
    if price.discount_pct is not None:
        return {"provider": provider, "discount": f"{plain_number(price.discount_pct)}%", **days}
    keys = (key for key in RATE_NAMES if key in (*price.rates, "output_mtok"))
    return {**{key: plain_number(price.rates.get(key, 0)) for key in keys}, "provider": provider, **days}


class _Trial:
    """The price book as the commands would leave it."""

    def __init__(self, ledger: LedgerSide, names: list[str], fields: dict[str, object]) -> None:
        typed = {key: Decimal(str(value)) if key in RATE_NAMES else value for key, value in fields.items()}
        entries = list(ledger.book.own.entries)
        for name in names:
            entries = with_fields(entries, typed | {"model": name}, str)
        self._ledger, self._book = ledger, PriceBook(PriceFile("", tuple(entries)), ledger.table)
        self._advised = {coverage_of(typed | {"model": name}, str) for name in names}
        self._sizes = sorted({0, *(one.covers.above + 1 for one in entries if one.covers.above)})

    def obstacles(self, row: RowComparison, price: ImpliedPrice) -> Iterator[str]:
        ledger, period = self._ledger, row.period
        if row.has_uncounted_calls or any(
            ledger.filters_out(period, (period.provider, one)) for one in row.recorded_models
        ):
            yield _OTHER_CALLS
        start_ns, has_compared = period.start * NS_PER_S, False
        for (provider, model), terms in self._calls_on(period.days[0]):
            may_be_of_provider = provider == period.provider or not ledger.table.find_provider(provider)
            is_compared = may_be_of_provider and model in row.recorded_models
            has_compared |= is_compared
            if not (is_compared or self._may_reach(terms)):
                continue
            for size in self._sizes:
                before, after = (
                    tariff.entries if (tariff := book.tariff(terms, start_ns, size)) else ()
                    for book in (ledger.book, self._book)
                )
                if is_compared:
                    yield from self._rivals(list(before), list(after), price)
                elif any(entry.covers in self._advised for entry in after):
                    yield f"{_OTHER_CALLS}, which are of {model}"
        if not has_compared:
            yield "the spans of these calls name another provider"

    def _rivals(self, before: list[OwnPrice], after: list[OwnPrice], price: ImpliedPrice) -> Iterator[str]:
        """Why a compared call, which these entries price before and after the commands, would not be put right."""
        if not any(entry.covers in self._advised for entry in after):
            yield _in_the_way(after[0]) if after else "it would not cover all of these calls"
        billed = {f"{kind}_mtok" for kind in price.billed_kinds}
        yield from (_in_the_way(entry) for entry in after if entry.fees.keys() & billed)
        if not any(entry.same_as for entry in after):
            for alias in (entry for entry in before if entry.same_as):
                yield f"it would override your alias ({alias}). Correct the price of {alias.same_as} instead"

    def _may_reach(self, terms: CallTerms) -> bool:
        """A quick test, which spares working out the tariff of every other model."""
        names = (name.lower() for name in (terms.response_model, terms.request_model) if name)
        return any(one.same_as or one.covers in self._advised for one in self._book.entries.for_models(names))

    def _calls_on(self, day: int) -> Iterator[tuple[tuple[str | None, str | None], CallTerms]]:
        """The terms of the day's calls. A model whose spans were not read has the plainest terms."""
        seen = defaultdict(list)
        for terms in self._ledger.terms_of_calls[0].get(day, ()):
            seller = self._ledger.book.seller_name(terms.provider, terms.host)
            seen[seller, terms.response_model or terms.request_model].append(terms)
        for key in self._ledger.models_called(day):
            yield from ((key, terms) for terms in seen.get(key) or [CallTerms(*key)])


def _in_the_way(entry: OwnPrice) -> str:
    return f"your own entry ({entry}) would win over it. Correct that entry, or end it with `spanledger prices remove`"
