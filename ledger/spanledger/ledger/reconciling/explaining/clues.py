"""Looking up what the ledger knows about the days that differ. Each query is made once, and only if it is needed."""

from collections import Counter, defaultdict
from functools import cache, cached_property

from spanledger.ledger.model_names import model_name
from spanledger.ledger.models.reconciliation import FlaggedCall, RunGaps
from spanledger.ledger.pricing.catalogue import find_provider
from spanledger.ledger.reconciling.explaining.explanations import Clues
from spanledger.ledger.reconciling.explaining.implied_prices import Implied
from spanledger.ledger.reconciling.lines import DAY
from spanledger.ledger.reconciling.matching.entries import Entry
from spanledger.ledger.reconciling.matching.holdings import NS, Holdings, Seller
from spanledger.ledger.reconciling.matching.verdicts import Finding

RUNS_LISTED = 10
DUPLICATES_LISTED = 10

GapsByRun = dict[str, Counter[str]]


class Investigator:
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
