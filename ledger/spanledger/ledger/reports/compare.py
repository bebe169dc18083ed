"""Two runs or two sessions side by side."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from heapq import nlargest
from typing import Any, NamedTuple

from spanledger.ledger.errors import BadInput, NotFound
from spanledger.ledger.figures import FigureKind, gaps_hiding
from spanledger.ledger.models import Bound, Change, Comparison, Margin, Side
from spanledger.ledger.reports.gates import GateLimits, check_gate
from spanledger.ledger.reports.parameters import check_choice
from spanledger.ledger.reports.runs import read_runs, run_summary
from spanledger.ledger.reports.sessions import read_sessions, session_advice
from spanledger.ledger.reports.totals import FieldValues, usd
from spanledger.ledger.reports.wording import cost_of, money, nonzero_flags
from spanledger.ledger.store import Snapshot, SubjectSums
from spanledger.ledger.sums import Sums, add_up
from spanledger.ledger.text import without_stray_spaces

# Each figure, with what a gap must hide to make it a lower bound. A rate or a mean duration describes what was seen.
_FIGURES: dict[str, FigureKind | None] = {
    "estimated_cost_usd": "cost",
    **dict.fromkeys(("total_tokens", "total_input_tokens", "total_output_tokens", "cached_input_tokens"), "tokens"),
    **dict.fromkeys(("llm_step_count", "tool_call_count"), "calls"),
    "task_count": "tasks",
    "failed_count": "outcomes",
    "cache_hit_pct": None,
    "wasted_cost_usd": "cost",
    "avg_cost_per_task_usd": "cost",
    "avg_tokens_per_task": "tokens",
    "avg_duration_ms": None,
}
_SESSION_FIGURES = _FIGURES | {"fallback_count": "calls", "wall_time_ms": "outcomes", "elapsed_ms": "calls"}

_PARTS = ("changed", "unchanged", "added", "removed", "without_subject")
_TASKS_NAMED = 5

_SubjectKey = tuple[str | None, int]
"""A subject's id, or the number of a turn that has none."""
_NO_SUBJECT: _SubjectKey = (None, 0)


def compare(snapshot: Snapshot, a: str, b: str, limits: GateLimits, *, kind: str | None, top: int) -> Comparison:
    if top < 1:
        raise BadInput(f"top must be 1 or more, not {top}.")
    a, b = (without_stray_spaces(one, partial(_exists, snapshot, kind)) for one in (a, b))
    kind, (fields_a, fields_b) = _find_sides(snapshot, [a, b], kind)
    side_a, side_b = _side(snapshot, kind, a, fields_a), _side(snapshot, kind, b, fields_b)
    for side in (side_a, side_b):
        if not side.task_count:
            raise BadInput(f"The run {side.id!r} has no tasks, so there is nothing to compare.")
    changes = [_change(name, fields_a, fields_b) for name in (_SESSION_FIGURES if kind == "sessions" else _FIGURES)]
    subjects = _compare_subjects(snapshot, kind, side_a, side_b, top)
    return Comparison.model_validate(
        {
            "kind": kind,
            "a": side_a,
            "b": side_b,
            "verdict": _verdict(changes[0]),
            "changes": changes,
            **subjects,
            "warnings": list(_warnings(side_a, side_b, subjects["only_in_a_count"], subjects["only_in_b_count"])),
            "gate": check_gate(b, side_b, limits, baseline=(a, side_a)),
            "prices_as_of": snapshot.prices.as_of(),
        }
    )


def _exists(snapshot: Snapshot, kind: str | None, side_id: str) -> bool:
    is_run = kind != "sessions" and snapshot.runs.exists(side_id)
    return is_run or (kind != "runs" and bool(read_sessions(snapshot, [side_id])))


def _side(snapshot: Snapshot, kind: str, side_id: str, fields: FieldValues) -> Side:
    advice = []
    if not fields["complete"] or any(fields["caveats"].values()):
        advice = run_summary(snapshot, side_id).advice if kind == "runs" else session_advice(snapshot, fields)
    return Side.model_validate({**fields, "id": side_id, "advice": advice})


def _find_sides(snapshot: Snapshot, ids: list[str], kind: str | None) -> tuple[str, list[FieldValues]]:
    """Whether the two ids are runs or sessions, and the totals of each."""
    check_choice("kind", kind, ("runs", "sessions"))
    found = {
        "sessions": read_sessions(snapshot, ids),
        "runs": read_runs(snapshot, [one for one in ids if snapshot.runs.exists(one)]),
    }
    # A session outside any run is a run too. As a session it has more to compare.
    counts = [[side["task_count"] for side in sides] for sides in found.values()]
    for option in (kind,) if kind else ("sessions", "runs") if counts[0] == counts[1] else ("runs", "sessions"):
        if len(found[option]) == 2:
            return option, found[option]
    known = {side[f"{option[:-1]}_id"] for option in found if kind in (None, option) for side in found[option]}
    for missing in ids:
        if missing not in known:
            raise NotFound(f"There is no {kind[:-1] if kind else 'run or session'} {missing!r}.")
    raise BadInput("One of the two is a run and the other a session. Compare two runs or two sessions.")


def _change(name: str, side_a: FieldValues, side_b: FieldValues) -> Change:
    a, b = side_a[name], side_b[name]
    bound = _bound_of(_is_whole(name, side_a), _is_whole(name, side_b))
    change, bound, missing = _with_missing(a, b, bound, _missing(name, side_a), _missing(name, side_b))
    change_pct = None if change is None or not a else 100 * change / a
    return Change(name=name, a=a, b=b, change=change, change_pct=change_pct, bound=bound, **missing)


def _missing(figure: str, side: FieldValues) -> float | None:
    """The dollars that a figure lacks. None if it is not money, or if one of its gaps has no size."""
    missing_usd: float | None = side["missing_cost_usd"]
    if figure == "avg_cost_per_task_usd":
        return missing_usd and missing_usd / side["task_count"]
    if figure == "wasted_cost_usd":
        return None if _may_yet_fail(side) else side["wasted_missing_cost_usd"]
    return missing_usd if figure == "estimated_cost_usd" else None


def _with_missing(
    a: float | None, b: float | None, bound: Bound, a_missing: float | None, b_missing: float | None
) -> tuple[float | None, Bound, FieldValues]:
    """The change, its bound, and the fields of `MissingCosts`.

    Each side may lack anything up to its estimate. What A lacks lowers the change, and what B lacks raises it.
    """
    fields: FieldValues = {"a_missing_cost_usd": a_missing, "b_missing_cost_usd": b_missing, "margin": None}
    if bound != "exact" and a_missing is not None and b_missing is not None:
        # A side with gaps may have no known cost, so that its estimate is all that it has.
        a, b = a if bound == "at_least" else a or 0, b if bound == "at_most" else b or 0
        if a is not None and b is not None:
            low, high = _difference(a + a_missing, b), _difference(a, b + b_missing)
            percentages = (100 * low / (a + a_missing), 100 * high / a) if a else (None, None)
            fields["margin"] = Margin(low_usd=low, high_usd=high, low_pct=percentages[0], high_pct=percentages[1])
            bound = "approximate" if bound == "unknown" else bound
    return _difference(a, b), bound, fields


def _may_yet_fail(side: FieldValues) -> bool:
    return bool(side["gaps"]["open_tasks"] or side["gaps"]["open_runs"])


def _is_whole(figure: str, side: FieldValues) -> bool:
    if figure == "wasted_cost_usd":
        return not (side["wasted_gaps"] or _may_yet_fail(side))
    hidden = _SESSION_FIGURES[figure]
    return hidden is None or not any(side["gaps"][gap] for gap in gaps_hiding(hidden))


def _verdict(cost: Change) -> str:
    """A sentence on the change in cost. It names a direction only where the gaps cannot reverse it."""
    if cost.change is None:
        sides = " and ".join(name for name, figure in (("A", cost.a), ("B", cost.b)) if figure is None)
        return f"The change in cost is unknown, since the cost of {sides} is unknown."
    if cost.margin:
        return _verdict_with_margin(cost, cost.margin)
    if cost.bound == "exact" and not cost.change:
        return "The cost did not change."
    if cost.bound == "unknown":
        return "The change in cost is unknown, since A and B are both incomplete."
    if cost.bound == "at_least" and cost.change <= 0:
        return "Whether B costs more or less is unknown, since B is incomplete."
    if cost.bound == "at_most" and cost.change >= 0:
        return "Whether B costs more or less is unknown, since A is incomplete."
    if cost.change_pct is None:
        return "The cost rose from nothing."
    floor = "" if cost.bound == "exact" else "at least "
    return f"The cost {'rose' if cost.change > 0 else 'fell'} by {floor}{_size(cost.change_pct)}."


def _verdict_with_margin(cost: Change, margin: Margin) -> str:
    sides = (("A", cost.a_missing_cost_usd), ("B", cost.b_missing_cost_usd))
    amounts = [f"{money(missing_usd)} from {name}" for name, missing_usd in sides if missing_usd]
    missing = " and ".join(amounts) or money(0)
    verb = "rose" if (cost.change or 0) > 0 else "fell"
    if not cost.change:
        known = "The known cost did not change"
    else:
        known = f"The known cost {verb} {'from nothing' if cost.change_pct is None else f'by {_size(cost.change_pct)}'}"
    if margin.low_usd <= 0 <= margin.high_usd:
        return f"{known}, but that is within what is missing: about {missing}."
    if margin.low_pct is None or margin.high_pct is None:
        return f"{known}. What is missing is about {missing}."
    ends = " to ".join(dict.fromkeys(map(_size, sorted((margin.low_pct, margin.high_pct), key=abs))))
    return f"{known}. With what is missing, about {missing}, the cost {verb} by {ends}."


def _size(pct: float) -> str:
    return f"{abs(pct):,.1f}%" if abs(pct) >= 0.1 else f"{abs(pct):.1g}%"


def _warnings(a: Side, b: Side, only_in_a: int, only_in_b: int) -> Iterator[str]:
    sides = (a,) if a.id == b.id else (a, b)
    for side in sides:
        if not side.complete:
            size = f" Its cost is {cost_of(side)}." if side.missing_cost_usd else ""
            yield f"{side.id!r} is incomplete, so its figures are lower bounds.{size}"
    if only_in_a or only_in_b:
        yield f"The two cover different subjects: {only_in_a} only in {a.id!r} and {only_in_b} only in {b.id!r}."
    if a.estimated_cost_usd == 0:
        yield f"The baseline {a.id!r} cost nothing, so the change in cost has no percentage."
    if _unfinished(b) > _unfinished(a):
        yield (
            f"More tasks failed, or were cancelled, interrupted or skipped: {_unfinished(b)} in {b.id!r} against"
            f" {_unfinished(a)} in {a.id!r}. Work that is not done costs less."
        )
    for side in sides:
        if caveats := nonzero_flags(side.caveats):
            yield f"The cost of {side.id!r} may be off ({caveats})."


def _unfinished(side: Side) -> int:
    return side.task_count - side.completed_count - side.open_count


class _SubjectSpend(NamedTuple):
    sums: Sums = Sums(cost_nanos=0)
    task_count: int = 0

    @property
    def tokens(self) -> int | None:
        return self.sums.stated().total_tokens

    @property
    def nanos(self) -> Any:
        return self.sums.stated().cost_nanos

    def is_whole(self, what: FigureKind) -> bool:
        return gaps_hiding(what).isdisjoint(self.sums.flags())


class _Pair(NamedTuple):
    key: _SubjectKey
    subject: str
    a: _SubjectSpend
    b: _SubjectSpend


class _Subjects:
    """The spend of one side by subject. A subject's attempts are added up."""

    def __init__(self, snapshot: Snapshot, kind: str, side: Side) -> None:
        found = snapshot.tasks.subjects_of_run(side.id) if kind == "runs" else snapshot.tasks.subjects_of_turns(side.id)
        self._snapshot, self._run_id = snapshot, side.id if kind == "runs" else None
        self._groups: dict[_SubjectKey, list[SubjectSums]] = defaultdict(list)
        self.names: dict[_SubjectKey, str] = {}
        for number, one in enumerate(found, 1):
            key = (one.subject_id, number if kind == "sessions" and one.subject_id is None else 0)
            self._groups[key].append(one)
            self.names[key] = one.subject_path or one.subject_id or f"turn {number}"
        self.spend = {
            key: _add_up(_SubjectSpend(one.sums, one.task_count) for one in groups)
            for key, groups in self._groups.items()
        }
        # A gap that belongs to no task may hide an attempt at any subject.
        of_tasks = add_up(one.sums for one in found)
        self.has_all_tasks = all(side.gaps[gap] == of_tasks[gap] for gap in gaps_hiding("tasks"))

    def missing_usd(self, spend: _SubjectSpend) -> float | None:
        return usd(spend.sums.missing_cost_nanos()) if self.has_all_tasks else None

    def task_ids(self, keys: list[_SubjectKey]) -> dict[_SubjectKey, list[str]]:
        """Each subject's tasks, the most expensive first. A turn is a group, but a run's group may hold many."""
        ids: dict[_SubjectKey, list[str]] = {key: [] for key in keys}
        if self._run_id is None:
            for key in keys:
                turns = sorted(self._groups.get(key, ()), key=lambda turn: -(turn.sums.cost_nanos or 0))
                ids[key] = [turn.task_id for turn in turns]
        else:
            for subject_id, task_id in self._snapshot.tasks.attempts(self._run_id, [one for one, _ in keys if one]):
                ids[subject_id, 0].append(task_id)
        return ids


def _compare_subjects(snapshot: Snapshot, kind: str, side_a: Side, side_b: Side, top: int) -> FieldValues:
    """Where the difference comes from, subject by subject."""
    a, b = _Subjects(snapshot, kind, side_a), _Subjects(snapshot, kind, side_b)
    parts: dict[str, list[_Pair]] = {name: [] for name in _PARTS}
    for key, subject in sorted((a.names | b.names).items(), key=lambda named: (named[1], named[0][0] or "")):
        pair = _Pair(key, subject, a.spend.get(key, _SubjectSpend()), b.spend.get(key, _SubjectSpend()))
        parts["without_subject" if key == _NO_SUBJECT else _part_of(pair)].append(pair)

    def bound(what: FigureKind, in_a: _SubjectSpend, in_b: _SubjectSpend) -> Bound:
        return _bound_of(a.has_all_tasks and in_a.is_whole(what), b.has_all_tasks and in_b.is_whole(what))

    def change(in_a: _SubjectSpend, in_b: _SubjectSpend) -> FieldValues:
        cost_change, cost_bound, missing = _with_missing(
            usd(in_a.nanos), usd(in_b.nanos), bound("cost", in_a, in_b), a.missing_usd(in_a), b.missing_usd(in_b)
        )
        return {
            "a_task_count": in_a.task_count,
            "b_task_count": in_b.task_count,
            "a_tokens": in_a.tokens,
            "b_tokens": in_b.tokens,
            "a_cost_usd": usd(in_a.nanos),
            "b_cost_usd": usd(in_b.nanos),
            "token_change": _difference(in_a.tokens, in_b.tokens),
            "cost_change_usd": cost_change,
            "cost_bound": cost_bound,
            "token_bound": bound("tokens", in_a, in_b),
            **missing,
        }

    movers = {part: nlargest(top, parts[part], key=_movement) for part in ("changed", "added", "removed")}
    a_ids, b_ids = (side.task_ids([one.key for pairs in movers.values() for one in pairs]) for side in (a, b))

    def listed(part: str) -> list[FieldValues]:
        return [
            {
                "subject": one.subject,
                "a_task_ids": a_ids[one.key][:_TASKS_NAMED],
                "b_task_ids": b_ids[one.key][:_TASKS_NAMED],
                **change(one.a, one.b),
            }
            for one in movers[part]
        ]

    return {
        "parts": [
            {
                "name": name,
                "subject_count": 0 if name == "without_subject" else len(pairs),
                **change(_add_up(one.a for one in pairs), _add_up(one.b for one in pairs)),
            }
            for name, pairs in parts.items()
            if pairs
        ],
        "subjects": listed("changed"),
        "added_subjects": listed("added"),
        "removed_subjects": listed("removed"),
        "changed_count": len(parts["changed"]),
        "only_in_a_count": len(parts["removed"]),
        "only_in_b_count": len(parts["added"]),
    }


def _bound_of(a_is_whole: bool, b_is_whole: bool) -> Bound:
    if a_is_whole:
        return "exact" if b_is_whole else "at_least"
    return "at_most" if b_is_whole else "unknown"


def _difference(a: Any, b: Any) -> Any:
    return None if a is None or b is None else round(b - a, 9)


def _add_up(parts: Iterable[_SubjectSpend]) -> _SubjectSpend:
    sums, task_counts = zip(*parts, strict=True)
    return _SubjectSpend(add_up(sums), sum(task_counts))


def _part_of(pair: _Pair) -> str:
    if not pair.a.task_count or not pair.b.task_count:
        return "removed" if pair.a.task_count else "added"
    a, b = ((one.tokens, one.nanos, one.is_whole("tokens"), one.is_whole("cost")) for one in (pair.a, pair.b))
    return "unchanged" if a == b else "changed"


def _movement(pair: _Pair) -> tuple[float, int]:
    """How far cost and tokens moved, as a sort key. A figure that became unknown moved by all that it was."""
    return abs((pair.b.nanos or 0) - (pair.a.nanos or 0)), abs((pair.b.tokens or 0) - (pair.a.tokens or 0))
