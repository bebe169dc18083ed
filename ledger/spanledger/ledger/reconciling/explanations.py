"""For a row that differs: what the ledger knows about it, what differs in words, and what to do next."""

from collections import Counter, defaultdict
from functools import cache, cached_property
from typing import Any, NamedTuple

from spanledger.ledger.figures import GAPS
from spanledger.ledger.model_names import model_name
from spanledger.ledger.models import FlaggedCall, RunGaps
from spanledger.ledger.pricing.catalogue import find_provider
from spanledger.ledger.pricing.own_prices import plain, rates_in_words
from spanledger.ledger.pricing.rates import RATE_NAMES
from spanledger.ledger.reconciling.billed_models import listed_as
from spanledger.ledger.reconciling.entries import ALL_MODELS, Entry, Finding
from spanledger.ledger.reconciling.implied_prices import Implied
from spanledger.ledger.reconciling.lines import DAY, moment_of
from spanledger.ledger.reconciling.matching import NS, Holdings, Seller
from spanledger.ledger.reports.advice import Commands
from spanledger.ledger.reports.wording import money

RUNS_LISTED = 10
DUPLICATES_LISTED = 10

GapsByRun = dict[str, Counter[str]]

RUNS_NAMED = 3

_FIGURES = {
    "input_tokens": "input tokens",
    "cached_input_tokens": "cached input tokens",
    "cache_write_tokens": "cache-write tokens",
    "output_tokens": "output tokens",
    "calls": "calls",
    "searches": "searches",
}
_PLAIN_TIERS = (None, "default", "standard", "message")
_NARROW = "If other applications use this account, narrow the export with --project, --workspace or --key."


class Clues(NamedTuple):
    """What the ledger knows about an entry's day and model."""

    runs: list[RunGaps]
    flags: Counter[str]
    duplicates: list[FlaggedCall]
    other_providers: list[str]
    """Under which it has the same model, and which no export is about."""
    price_sources: set[str]
    implied: Implied | None
    is_narrowed: bool


class Investigator:
    """Looks up the clues for the days that differ. Each query is made once, and only if it is needed."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings, self._snapshot = holdings, holdings.snapshot
        self._gaps_of_runs = cache(lambda span: self._snapshot.run_gaps.matching(holdings.question(span)))

    def with_known_gaps(self, entry: Entry, finding: Finding) -> Finding:
        """Where the export has no usage, a gap is still the likeliest cause of a higher bill."""
        is_short = (entry.billed.cost_usd or 0) > (entry.held.cost_usd or 0) and entry.held.cost_usd is not None
        may_lack_calls = finding.verdict == "price_differs" and not finding.usage_agrees and is_short
        if (finding.verdict == "calls_missing" or may_lack_calls) and entry.charge != "unknown" and self._gaps(entry):
            return finding._replace(verdict="known_gap")
        return finding

    def clues(self, entry: Entry, finding: Finding, implied: Implied | None) -> Clues:
        sheet, holdings = entry.sheet, self._holdings
        sellers = [(sheet.provider, model) for model in entry.held_models]
        flags = sum((holdings.flags(sheet, seller) for seller in sellers), Counter[str]())
        gaps = self._gaps(entry) if finding.verdict == "known_gap" else {}
        for found in gaps.values():
            flags.update(found)
        worst = sorted(gaps, key=lambda run_id: (-gaps[run_id].total(), run_id))[:RUNS_LISTED]
        duplicates = [
            call
            for day in (sheet.days if flags["possible_duplicates"] else ())
            for seller in sellers
            for call in self._duplicates.get((day, seller), ())
        ]
        others = {
            provider or "no provider"
            for (provider, model), spend in holdings.during(sheet)
            if provider not in holdings.providers and model and entry.model and not spend.amounts.is_nothing
            if model_name(model).family == model_name(entry.model).family
        }
        priced = holdings.prices(sheet, entry.held_models) if finding.verdict == "price_differs" else []
        return Clues(
            runs=[RunGaps(run_id=run_id, gaps=gaps[run_id]) for run_id in worst],
            flags=flags,
            duplicates=duplicates[:DUPLICATES_LISTED],
            other_providers=sorted(others),
            price_sources={one["source"] for one in priced},
            implied=implied,
            is_narrowed=bool(holdings.question().filters),
        )

    def _gaps(self, entry: Entry) -> GapsByRun:
        sheet = entry.sheet
        families = {model_name(name).family for name in (*entry.billed_as, *entry.held_models) if name}
        found: GapsByRun = defaultdict(Counter)
        parts = [self._gaps_of_runs((sheet.start, sheet.end))]
        for day in sheet.days:
            for (provider, model), by_run in self._gaps_of_spend.get(day, {}).items():
                is_of_seller = provider == sheet.provider or not find_provider(provider)
                if is_of_seller and (model is None or entry.item or model_name(model).family in families):
                    parts.append(by_run)
        for run_id, gaps in (item for part in parts for item in part.items()):
            found[run_id].update(gaps)
        return found

    @cached_property
    def _gaps_of_spend(self) -> dict[int, dict[Seller, GapsByRun]]:
        found: dict[int, dict[Seller, GapsByRun]] = defaultdict(lambda: defaultdict(lambda: defaultdict(Counter)))
        for one in self._snapshot.reconciling.gaps_by_run(self._holdings.question()):
            gaps = {name: count for name, count in one.sums.items() if count}
            found[one.day_ns // NS // DAY][one.provider, one.model][one.run_id].update(gaps)
        return found

    @cached_property
    def _duplicates(self) -> dict[tuple[int, Seller], list[FlaggedCall]]:
        found = defaultdict(list)
        for one in self._snapshot.reconciling.possible_duplicates(self._holdings.question(), DUPLICATES_LISTED):
            call = FlaggedCall(run_id=one.run_id, task_id=one.task_id, span_id=one.span_id, request_id=one.request_id)
            found[one.started_ns // NS // DAY, (one.provider, one.model)].append(call)
        return found


def explained(entry: Entry, finding: Finding, clues: Clues, commands: Commands) -> dict[str, Any]:
    """Fields of its row."""
    fields: dict[str, Any] = {"differs": list(finding.differs), "explanation": _difference(entry, finding)}
    if finding.verdict == "known_gap":
        steps = _about_gaps(clues)
        fields |= {"runs": clues.runs, "commands": [commands.report(run.run_id) for run in clues.runs[:RUNS_NAMED]]}
    elif finding.verdict == "calls_missing":
        steps = _about_missing(entry, clues)
    elif finding.verdict == "calls_extra":
        steps = _about_extra(entry, clues)
    else:
        steps = _about_price(entry, finding, clues)
        if (implied := clues.implied) and _shows_a_price(entry, finding, clues):
            fields |= {"implied_rates": implied.by_kind or None, "implied_discount_pct": implied.discount_pct}
            if "seller" not in clues.price_sources:
                fields["commands"] = _price_commands(entry, implied, commands)
    if (entry.held.cost_usd or 0) > (entry.billed.cost_usd or 0) or finding.verdict == "calls_extra":
        fields["possible_duplicates"] = clues.duplicates
    if entry.sheet.is_running:
        day = moment_of(entry.sheet.end - 1).date()
        steps.insert(0, f"This day is still running, so either side may lag. --until {day} leaves it out.")
    return fields | {"next_step": " ".join(steps)}


def _difference(entry: Entry, finding: Finding) -> str:
    parts = []
    for name in (name for name in _FIGURES if name in finding.differs):
        billed, held = getattr(entry.billed, name), getattr(entry.held, name)
        parts.append(f"{_FIGURES[name]} {billed:,} billed, {f'{held:,}' if held else 'none'} in the ledger")
    if "cost_usd" in finding.differs or not parts:
        held_usd = "no cost" if entry.held.cost_usd is None else money(entry.held.cost_usd)
        parts.append(f"cost {money(entry.billed.cost_usd or 0)} billed, {held_usd} in the ledger")
    text = "; ".join(parts)
    text = f"{text[0].upper()}{text[1:]}."
    if requests := entry.requests:
        kinds = (("not in the ledger", requests.missing), ("not billed", requests.extra))
        counts = [f"{len(ids):,} {words}" for words, ids in (*kinds, ("with other figures", requests.different)) if ids]
        text += f" Requests: {', '.join(counts)}." if counts else ""
    return f"The usage agrees. {text}" if finding.usage_agrees and finding.differs == ("cost_usd",) else text


def _about_gaps(clues: Clues) -> list[str]:
    names = ", ".join(name for name in GAPS if clues.flags[name] and name != "unpriced_calls")
    reports = " The report of each run says what to do." if clues.runs else " `spanledger usage` says what to do."
    return [f"The ledger knew that it was incomplete here: {names}.{reports}"]


def _about_missing(entry: Entry, clues: Clues) -> list[str]:
    if entry.charge == "unknown":
        return ["This charge names no model and is of no kind that spanledger knows. Look it up with the provider."]
    if entry.charge != "model":
        return ["The ledger lacks searches. Some producers leave them out of spans; instrument() reads them.", _NARROW]
    steps = []
    if clues.other_providers:
        others = " and ".join(clues.other_providers)
        steps.append(
            f"The ledger has this model under {others}. If those are the calls, give their spans the seller's"
            " server.address or gen_ai.provider.name."
        )
    elif entry.model and not entry.held_models and not listed_as(entry.sheet.provider, entry.model):
        steps.append("This name matches no model of that day in the ledger, and none in the price list.")
    if "batch" in _tiers(entry):
        steps.append("The bill includes batch requests, which run at the provider and may leave no span.")
    if clues.is_narrowed:
        steps.append("The ledger was narrowed with --where, so the export must be narrowed to the same calls.")
    return [*steps, _NARROW, "Otherwise look for a client that is not instrumented, or for sampled or pruned traces."]


def _about_extra(entry: Entry, clues: Clues) -> list[str]:
    if clues.flags["possible_duplicates"]:
        return [
            "The ledger has flagged calls here as possible duplicates. Pass the trace context on to gateways, or send"
            " the ledger one side's spans only."
        ]
    steps = [
        "If some of these calls went through another account, project or key, narrow the ledger with --where."
        " Otherwise look for calls that are recorded twice, or that a cache or a mock answered."
    ]
    if any(line.request_id for line in entry.usage_lines.get("activity", ())):
        steps.append("If the export begins or ends within this day, give that time as --since or --until.")
    return steps


def _about_price(entry: Entry, finding: Finding, clues: Clues) -> list[str]:
    if finding.is_of_cache:
        return [
            "The provider splits the input between the cache and the rest in another way, and each has its own rate."
            " Use instrument(), or a producer that reports cache reads and writes."
        ]
    steps = []
    if not finding.usage_agrees:
        steps.append("The export has no usage for this, so calls may differ rather than prices. Add the usage export.")
        if clues.flags["possible_duplicates"]:
            steps.append("The ledger has flagged calls here as possible duplicates.")
    if not entry.cost_lines:
        steps.append("The costs have no row for it: they may lag behind the usage, or the usage was free or prepaid.")
    if _is_partly_prepaid(entry):
        steps.append("Some of the usage is of the Priority Tier, which Anthropic leaves out of its cost report.")
    elif tiers := _tiers(entry):
        steps.append(f"The bill includes the tier {' and '.join(tiers)}, whose rate applies only if spans name it.")
    if entry.held_fees_usd and not any(line.charge != "model" for line in entry.cost_lines):
        steps.append(f"The ledger's cost includes {money(entry.held_fees_usd)} for searches.")
    if clues.flags["unpriced_calls"]:
        steps.append("The ledger has no price for some of these calls.")
    if clues.flags["calls_without_cache_detail"]:
        steps.append("Some calls lack their cache counts, which instrument() would read.")
    if "seller" in clues.price_sources:
        steps.append("The ledger took the charge that the seller stated in its answers.")
    elif entry.sheet.provider == "openrouter":
        steps.append("OpenRouter's price depends on the host. instrument() reads the charge from each answer.")
    return [*steps, *_about_implied(entry, clues.implied)] if _shows_a_price(entry, finding, clues) else steps


def _shows_a_price(entry: Entry, finding: Finding, clues: Clues) -> bool:
    """A price that was fitted to missing or doubled calls would hide them. Contracts seldom cost more than the list."""
    if _is_partly_prepaid(entry):
        return False
    if finding.usage_agrees or clues.flags["unpriced_calls"]:
        return True
    return not clues.flags["possible_duplicates"] and (entry.billed.cost_usd or 0) < (entry.held.cost_usd or 0)


def _is_partly_prepaid(entry: Entry) -> bool:
    return entry.sheet.provider == "anthropic" and "priority" in _tiers(entry)


def _about_implied(entry: Entry, implied: Implied | None) -> list[str]:
    if implied is None:
        if entry.charge != "model":
            return [
                "A discount covers searches too. To price them apart, give `spanledger prices set` the model's token"
                " rates and one for searches, as in --rate web_searches_kcount=10."
            ]
        if entry.item == ALL_MODELS:
            return ["Export the costs by line item or model to see which rate differs."]
        if not (entry.held.tokens and entry.billed.cost_usd):
            return []
        blended = plain(float(f"{entry.billed.cost_usd / entry.held.tokens * 1e6:.3g}"))
        return [f"The bill implies ${blended} per million tokens of all kinds, and does not split that by kind."]
    found = []
    if implied.discount_pct is not None:
        found.append(f"{plain(implied.discount_pct)}% off the list" if implied.discount_pct else "the list price")
    if implied.by_kind:
        found.append(rates_in_words({f"{kind}_mtok": rate for kind, rate in implied.by_kind.items()}))
    return [f"The bill implies {': '.join(found)}."]


def _price_commands(entry: Entry, implied: Implied, commands: Commands) -> list[str]:
    provider, since = entry.sheet.provider, moment_of(implied.since).date()
    days = {"from": since, "until": moment_of(implied.until).date() if implied.until else None}
    # An entry for a model covers its dated snapshots too.
    aliases = {name: model_name(name).alias for name in entry.held_models if name}
    names = sorted(name for name, alias in aliases.items() if alias == name or alias not in aliases)
    changes = []
    if implied.discount_pct is not None:
        models: list[str | None] = [None] if implied.is_for_all_models else [*names]
        discount = {"provider": provider, "discount": f"{plain(implied.discount_pct)}%"}
        changes = [commands.set_price(model, discount | days) for model in models]
    elif "input_mtok" in implied.rates:
        rates = {key: plain(implied.rates.get(key, 0)) for key in RATE_NAMES if key in (*implied.rates, "output_mtok")}
        changes = [commands.set_price(name, {**rates, "provider": provider, **days}) for name in names]
    return [*changes, commands.rebuild(since)] if changes else []


def _tiers(entry: Entry) -> list[str]:
    return sorted({line.tier for line in entry.lines if line.tier and line.tier.lower() not in _PLAIN_TIERS})
