"""Where the difference between two runs or sessions comes from, subject by subject."""

from collections import defaultdict
from collections.abc import Iterable
from heapq import nlargest
from typing import Any, NamedTuple

from spanledger.ledger.figures import Hidden, gaps_hiding
from spanledger.ledger.models.comparison import Bound, Side
from spanledger.ledger.reports.totals import Fields, usd
from spanledger.ledger.store import Snapshot
from spanledger.ledger.sums import Sums, add_up

_PARTS = ("changed", "unchanged", "added", "removed", "without_subject")

_Key = tuple[str | None, int]
"""A subject's id, or the number of a turn that has none."""
_NO_SUBJECT: _Key = (None, 0)


class _Spend(NamedTuple):
    sums: Sums = Sums(cost_nanos=0)
    task_count: int = 0

    @property
    def tokens(self) -> int | None:
        return self.sums.stated().total_tokens

    @property
    def nanos(self) -> Any:
        return self.sums.stated().cost_nanos

    def is_whole(self, what: Hidden) -> bool:
        return gaps_hiding(what).isdisjoint(self.sums.flags())


class _Pair(NamedTuple):
    subject: str
    a: _Spend
    b: _Spend


class _Subjects:
    """Those of one side. A subject's attempts are added up."""

    def __init__(self, snapshot: Snapshot, kind: str, side: Side) -> None:
        found = snapshot.tasks.subjects_of_run(side.id) if kind == "runs" else snapshot.tasks.subjects_of_turns(side.id)
        attempts: dict[_Key, list[_Spend]] = defaultdict(list)
        self.names: dict[_Key, str] = {}
        for number, one in enumerate(found, 1):
            key = (one.subject_id, number if kind == "sessions" and one.subject_id is None else 0)
            attempts[key].append(_Spend(one.sums, one.task_count))
            self.names[key] = one.subject_path or one.subject_id or f"turn {number}"
        self.spend = {key: _add_up(parts) for key, parts in attempts.items()}
        # A gap that belongs to no task may hide an attempt at any subject.
        of_tasks = add_up(one.sums for one in found)
        self.has_all_tasks = all(side.gaps[gap] == of_tasks[gap] for gap in gaps_hiding("tasks"))


def compare_subjects(snapshot: Snapshot, kind: str, side_a: Side, side_b: Side, top: int) -> Fields:
    a, b = _Subjects(snapshot, kind, side_a), _Subjects(snapshot, kind, side_b)
    parts: dict[str, list[_Pair]] = {name: [] for name in _PARTS}
    for key, subject in sorted((a.names | b.names).items(), key=lambda named: (named[1], named[0][0] or "")):
        pair = _Pair(subject, a.spend.get(key, _Spend()), b.spend.get(key, _Spend()))
        parts["without_subject" if key == _NO_SUBJECT else _part_of(pair)].append(pair)

    def bound(what: Hidden, in_a: _Spend, in_b: _Spend) -> Bound:
        return bound_of(a.has_all_tasks and in_a.is_whole(what), b.has_all_tasks and in_b.is_whole(what))

    def change(in_a: _Spend, in_b: _Spend) -> Fields:
        return {
            "a_task_count": in_a.task_count,
            "b_task_count": in_b.task_count,
            "a_tokens": in_a.tokens,
            "b_tokens": in_b.tokens,
            "a_cost_usd": usd(in_a.nanos),
            "b_cost_usd": usd(in_b.nanos),
            "token_change": difference(in_a.tokens, in_b.tokens),
            "cost_change_usd": usd(difference(in_a.nanos, in_b.nanos)),
            "cost_bound": bound("cost", in_a, in_b),
            "token_bound": bound("tokens", in_a, in_b),
        }

    def listed(part: str) -> list[Fields]:
        return [{"subject": one.subject, **change(one.a, one.b)} for one in nlargest(top, parts[part], key=_movement)]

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


def bound_of(a_is_whole: bool, b_is_whole: bool) -> Bound:
    if a_is_whole:
        return "exact" if b_is_whole else "at_least"
    return "at_most" if b_is_whole else "unknown"


def difference(a: Any, b: Any) -> Any:
    return None if a is None or b is None else round(b - a, 9)


def _add_up(parts: Iterable[_Spend]) -> _Spend:
    sums, task_counts = zip(*parts, strict=True)
    return _Spend(add_up(sums), sum(task_counts))


def _part_of(pair: _Pair) -> str:
    if not pair.a.task_count or not pair.b.task_count:
        return "removed" if pair.a.task_count else "added"
    a, b = ((one.tokens, one.nanos, one.is_whole("tokens"), one.is_whole("cost")) for one in (pair.a, pair.b))
    return "unchanged" if a == b else "changed"


def _movement(pair: _Pair) -> tuple[float, int]:
    """A figure that became unknown moved by all that it was."""
    return abs((pair.b.nanos or 0) - (pair.a.nanos or 0)), abs((pair.b.tokens or 0) - (pair.a.tokens or 0))
