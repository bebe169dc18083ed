"""Explaining a row that differs: the difference in words, and what to do next."""

from typing import Any, NamedTuple

from spanledger.ledger.figures import GAPS
from spanledger.ledger.pricing.own_prices import plain_number, rates_in_words
from spanledger.ledger.reconciling.evidence import RowEvidence
from spanledger.ledger.reconciling.implied_prices import Doubt, ImpliedPrice
from spanledger.ledger.reconciling.lines import datetime_of
from spanledger.ledger.reconciling.verdicts import Judgement, RowComparison, SizedGaps
from spanledger.ledger.reports.advice import ShellCommands
from spanledger.ledger.reports.wording import money

RUNS_WITH_COMMANDS = 3

_FIGURE_NAMES = {
    "input_tokens": "input tokens",
    "cached_input_tokens": "cached input tokens",
    "cache_write_tokens": "cache-write tokens",
    "output_tokens": "output tokens",
    "calls": "calls",
    "searches": "searches",
}
# An option stands alone in its backticks, so that the page can put the name of its own field there.
_NARROW_THE_EXPORT = (
    "If other applications use this account, narrow the export with `--project`, `--workspace` or `--key`."
)
_COSTS_BY_KIND = {"openai": "the costs grouped by line item", "anthropic": "the costs by model and token type"}
_DOUBTS = {
    Doubt.NO_MODEL: "These costs name no model, so they prove no price. Export {costs} to see which rate differs.",
    Doubt.NO_USAGE: "The export has no usage for this, so calls may differ rather than prices. Add the usage export,"
    " grouped by model.",
    Doubt.NO_COSTS: "The costs have no row for it: they may lag behind the usage, or the usage was free or prepaid.",
    Doubt.FILES_DIFFER: "The costs and the usage cannot be paired token for token, so they prove no price. Download"
    " both anew, for the same projects, workspaces and keys, and grouped in the same way, also by region and speed.",
    Doubt.CACHE_LIFETIME: "The bill's cache writes have other lifetimes than the ledger's, and a longer one costs more."
    " The spans lack the cache lifetime, which instrument() reads.",
    Doubt.AVERAGE: "The bill's lines have different rates for this model, such as by project, region or host, so one"
    " price would be their average. Set the prices from your contract, or reconcile each part by itself.",
    Doubt.PART_OF_DAY: "Only a whole day that has ended proves a price. Export such days, with a row for each.",
    Doubt.PREPAID: "Some of the usage is of the Priority Tier, which Anthropic leaves out of its cost report.",
    Doubt.TIERS: "The bill includes the tier {tiers}, whose rate applies only if spans name it.",
    Doubt.ROUNDED: "These costs are rounded too coarsely to prove a price. Those of the provider's API are finer, and"
    " `spanledger reconcile --fetch` reads them.",
    Doubt.NOT_BY_KIND: "These costs are not split by kind of token, so several prices would fit. Export {costs}.",
    Doubt.SEVERAL_RATES: "These calls had several rates, by tier, region, size or the like, and the export does not"
    " prove one change for all. Export more days, or set the prices from your contract.",
    Doubt.UNSTEADY: "No other day has this rate, so it may be an average of several. Export more days, with the usage"
    " grouped by batch and service tier too.",
}


class Explanation(NamedTuple):
    fields: dict[str, Any]
    """The fields of a `ReconciledRow` that say what differs and what to do."""
    steps: list[str]
    """The parts of the next step. The first names the cause, in the same words for each row that has it."""


def explain(row: RowComparison, judgement: Judgement, evidence: RowEvidence, commands: ShellCommands) -> Explanation:
    fields: dict[str, Any] = {"differs": list(judgement.differs), "explanation": _difference_in_words(row, judgement)}
    fields["runs"] = evidence.runs
    if gaps := judgement.gaps:
        fields["explanation"] += f" {_gaps_in_words(row, judgement, gaps)}"
        fields |= {"missing_cost_usd": gaps.missing_usd, "unexplained_usd": round(gaps.unexplained_usd, 9)}
    if judgement.verdict == "known_gap":
        steps = _steps_for_gaps(evidence)
        fields["commands"] = [commands.report(run.run_id) for run in evidence.runs[:RUNS_WITH_COMMANDS]]
    elif judgement.verdict == "calls_missing":
        steps = _steps_for_missing(row, evidence)
    elif judgement.verdict == "calls_extra":
        steps = _steps_for_extra(row, evidence)
    else:
        steps = _steps_for_price(row, judgement, evidence)
        if isinstance(implied := evidence.implied, ImpliedPrice):
            fields |= {"implied_rates": implied.by_kind or None, "implied_discount_pct": implied.discount_pct}
            fields["commands"] = evidence.advice.commands if evidence.advice else []
    if (row.recorded.cost_usd or 0) > (row.billed.cost_usd or 0) or judgement.verdict == "calls_extra":
        fields["possible_duplicates"] = evidence.duplicates
    if row.period.is_running:
        day = datetime_of(row.period.end - 1).date()
        steps.append(f"{day} is still running, so either side may lag. Set `--until` to that day to leave it out.")
    return Explanation(fields, steps)


def explain_untraced(row: RowComparison) -> Explanation:
    if row.charge in ("untraced", "code_execution"):
        return Explanation({"explanation": "No span could carry this charge."}, [])
    words = f"{money(row.billed.cost_usd)} was billed with no model and no requests, so no span could carry it."
    if row.charge == "unknown":
        return Explanation({"explanation": words}, ["Look this charge up with the provider."])
    costs = _COSTS_BY_KIND.get(row.period.provider, "the costs by model")
    step = f"It may be for storage, or for a kind of model whose usage was not given. Export {costs} to see."
    return Explanation({"explanation": words}, [step])


def _difference_in_words(row: RowComparison, judgement: Judgement) -> str:
    parts = []
    for name in (name for name in _FIGURE_NAMES if name in judgement.differs):
        billed, recorded = getattr(row.billed, name), getattr(row.recorded, name)
        parts.append(
            f"{_FIGURE_NAMES[name]} {billed:,} billed, {f'{recorded:,}' if recorded else 'none'} in the ledger"
        )
    if "cost_usd" in judgement.differs or not parts:
        recorded_usd = "no cost" if row.recorded.cost_usd is None else money(row.recorded.cost_usd)
        parts.append(f"cost {money(row.billed.cost_usd or 0)} billed, {recorded_usd} in the ledger")
    text = "; ".join(parts)
    text = f"{text[0].upper()}{text[1:]}."
    if judgement.with_billed_usage_usd is not None:
        text += f" With just the billed calls, the ledger would have {money(judgement.with_billed_usage_usd)}."
    if requests := row.requests:
        kinds = (("not in the ledger", requests.missing), ("not billed", requests.extra))
        counts = [f"{len(ids):,} {words}" for words, ids in (*kinds, ("with other figures", requests.different)) if ids]
        text += f" Requests: {', '.join(counts)}." if counts else ""
    return f"The usage agrees. {text}" if judgement.usage_agrees and judgement.differs == ("cost_usd",) else text


def _gaps_in_words(row: RowComparison, judgement: Judgement, gaps: SizedGaps) -> str:
    size, recorded = f"Known gaps cost about {money(gaps.missing_usd)}", row.recorded.cost_usd or 0
    if gaps.tokens_usd and judgement.verdict == "price_differs":
        whole = money(recorded + gaps.tokens_usd)
        return f"{size}, which explains the tokens but not the price: with them, the ledger would have {whole}."
    short = f"a difference of {money((row.billed.cost_usd or 0) - recorded)}"
    if gaps.tokens_usd:
        short = f"the {money(gaps.tokens_usd)} that the missing tokens are worth at the ledger's rates"
    if gaps.unexplained_usd:
        return f"{size}, which leaves unexplained {money(gaps.unexplained_usd)} of {short}."
    return f"{size}, which explains {short}."


def _steps_for_gaps(evidence: RowEvidence) -> list[str]:
    names = ", ".join(name for name in GAPS if evidence.flags[name] and name != "unpriced_calls")
    reports = " The report of each run says what to do." if evidence.runs else " `spanledger usage` says what to do."
    return [f"The ledger knew that it was incomplete here: {names}.{reports}"]


def _steps_for_missing(row: RowComparison, evidence: RowEvidence) -> list[str]:
    if evidence.why_empty:
        return [evidence.why_empty]
    if row.charge == "unknown":
        return ["This charge names no model, and may be for usage that has no cost. Look it up with the provider."]
    if row.has_owner_without_usage:
        return [
            "The costs include a project, workspace or key that the usage export lacks. Export both for the same ones.",
            _NARROW_THE_EXPORT,
        ]
    if row.charge != "model":
        return [
            "The ledger lacks searches. Some producers leave them out of spans; instrument() reads them.",
            _NARROW_THE_EXPORT,
        ]
    steps = []
    if evidence.other_providers:
        others = " and ".join(evidence.other_providers)
        steps.append(
            f"The ledger has this model under {others}. If those are the calls, give their spans the seller's"
            " server.address or gen_ai.provider.name."
        )
    elif row.model and not row.recorded_models and not evidence.is_listed:
        steps.append("This name matches no model of that day in the ledger, and none in the price list.")
    if "batch" in row.tiers:
        steps.append("The bill includes batch requests, which run at the provider and may leave no span.")
    if evidence.is_narrowed:
        steps.append("The ledger was narrowed with `--where`, so the export must be narrowed to the same calls.")
    return [
        *steps,
        _NARROW_THE_EXPORT,
        "Otherwise look for a client that is not instrumented, or for sampled or pruned traces.",
    ]


def _steps_for_extra(row: RowComparison, evidence: RowEvidence) -> list[str]:
    if evidence.flags["possible_duplicates"]:
        return [
            "The ledger has flagged calls here as possible duplicates. Pass the trace context on to gateways, or send"
            " the ledger one side's spans only."
        ]
    steps = [
        "If some of these calls went through another account, project or key, narrow the ledger with `--where`."
        " Otherwise look for calls that are recorded twice, or that a cache or a mock answered."
    ]
    if any(line.request_id for line in row.usage_lines.get("activity", ())):
        steps.append("If the export begins or ends within this day, give that time as `--since` or `--until`.")
    return steps


def _steps_for_price(row: RowComparison, judgement: Judgement, evidence: RowEvidence) -> list[str]:
    if judgement.cache_differs and not judgement.gaps:
        return [
            "The provider splits the input between the cache and the rest in another way, and each has its own rate."
            " Use instrument(), or a producer that reports cache reads and writes."
        ]
    steps = [_what_the_bill_proves(row, judgement, evidence)]
    if (advice := evidence.advice) and advice.remark and advice.commands:
        steps.append(advice.remark)
    if not judgement.usage_agrees and row.billed.input_tokens is None and evidence.flags["possible_duplicates"]:
        steps.append("The ledger has flagged calls here as possible duplicates.")
    if row.recorded_fees_usd and not any(line.charge != "model" for line in row.cost_lines):
        steps.append("The ledger's cost includes searches.")
    if evidence.flags["unpriced_calls"]:
        steps.append("The ledger has no price for some of these calls.")
    if evidence.flags["calls_without_cache_detail"]:
        steps.append("Some calls lack their cache counts, which instrument() would read.")
    if "seller" in evidence.price_sources:
        steps.append("The ledger took the charge that the seller stated in its answers.")
    elif row.period.provider == "openrouter":
        steps.append("OpenRouter's price depends on the host. instrument() reads the charge from each answer.")
    return steps


def _what_the_bill_proves(row: RowComparison, judgement: Judgement, evidence: RowEvidence) -> str:
    implied = evidence.implied
    if judgement.is_incomplete:
        return "No price is suggested, since the ledger has gaps here. Reconcile a day without gaps for that."
    if implied is None:
        return (
            "A discount covers searches too. To price them apart, give `spanledger prices set` the model's token"
            " rates and one for searches, as in `--rate web_searches_kcount=10`."
        )
    if isinstance(implied, Doubt):
        costs = _COSTS_BY_KIND.get(row.period.provider, "more days")
        return _DOUBTS[implied].format(costs=costs, tiers=" and ".join(row.tiers))
    if implied.discount_pct is None:
        price = rates_in_words({f"{kind}_mtok": rate for kind, rate in implied.by_kind.items()})
    else:
        price = f"{plain_number(implied.discount_pct)}% off the list" if implied.discount_pct else "the list price"
    if (advice := evidence.advice) and advice.remark and not advice.commands:
        return f"The bill shows {price}. {advice.remark}"
    return f"The bill shows {price} on these days. Only your contract can tell about other days and models."
