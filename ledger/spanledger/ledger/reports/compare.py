"""Two runs or two sessions, side by side."""

from heapq import nlargest
from typing import Any

from sqlalchemy import Connection, func, select

from spanledger.ledger.errors import BadInput, NotFound
from spanledger.ledger.models import Change, Comparison, Side, SubjectChange
from spanledger.ledger.reports.figures import Fields, usd
from spanledger.ledger.reports.gates import check_gate
from spanledger.ledger.reports.runs import read_runs, run_exists
from spanledger.ledger.reports.sessions import read_sessions
from spanledger.ledger.reports.tasks import IN_ORDER
from spanledger.ledger.store.rollups import summed
from spanledger.ledger.store.schema import tasks

MAX_SUBJECTS = 20

_FIGURES = (
    *("estimated_cost_usd", "total_tokens", "total_input_tokens", "total_output_tokens", "cached_input_tokens"),
    *("llm_step_count", "tool_call_count", "task_count", "failed_count", "cache_hit_pct", "wasted_cost_usd"),
    *("avg_cost_per_task_usd", "avg_tokens_per_task", "avg_duration_ms"),
)
_SESSION_FIGURES = ("fallback_count", "wall_time_ms", "elapsed_ms")

_Subjects = dict[str, tuple[str, int | None, float | None]]  # by id: name, tokens and nano-dollars


def compare(
    connection: Connection,
    a: str,
    b: str,
    *,
    kind: str | None,
    max_increase_pct: float | None,
    max_cost: float | None,
    allow_incomplete: bool,
) -> Comparison:
    kind, (fields_a, fields_b) = _find(connection, [a, b], kind)
    side_a, side_b = Side.model_validate({**fields_a, "id": a}), Side.model_validate({**fields_b, "id": b})
    for side in (side_a, side_b):
        if not side.task_count:
            raise BadInput(f"The run {side.id!r} has no tasks, so there is nothing to compare.")
    of_a, of_b = _subjects(connection, kind, a), _subjects(connection, kind, b)
    only_a, only_b = len(of_a.keys() - of_b.keys()), len(of_b.keys() - of_a.keys())
    moved = [_subject_change(of_a[key], of_b[key]) for key in sorted(of_a.keys() & of_b.keys())]

    warnings = [
        f"{side.id!r} is incomplete, so its figures are lower bounds." for side in (side_a, side_b) if not side.complete
    ]
    if only_a or only_b:
        warnings.append(f"The two cover different subjects: {only_a} only in {a!r} and {only_b} only in {b!r}.")
    if side_a.estimated_cost_usd == 0:
        warnings.append(f"The baseline {a!r} cost nothing, so the change in cost has no percentage.")
    gate = None
    if max_increase_pct is not None or max_cost is not None:
        gate = check_gate(
            b,
            side_b,
            max_cost=max_cost,
            allow_incomplete=allow_incomplete,
            baseline=(a, side_a),
            max_increase_pct=max_increase_pct,
        )
    names = _FIGURES + (_SESSION_FIGURES if kind == "sessions" else ())
    return Comparison(
        kind="runs" if kind == "runs" else "sessions",
        a=side_a,
        b=side_b,
        changes=[_change(name, fields_a[name], fields_b[name]) for name in names],
        subjects=nlargest(MAX_SUBJECTS, (one for one in moved if any(_movement(one))), key=_movement),
        only_in_a_count=only_a,
        only_in_b_count=only_b,
        warnings=warnings,
        gate=gate,
    )


def _find(connection: Connection, ids: list[str], kind: str | None) -> tuple[str, list[Fields]]:
    if kind not in (None, "runs", "sessions"):
        raise BadInput(f"kind must be runs or sessions, not {kind!r}.")
    found = {
        "sessions": read_sessions(connection, ids),
        "runs": read_runs(connection, [one for one in ids if run_exists(connection, one)]),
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


def _subjects(connection: Connection, kind: str, one: str) -> _Subjects:
    """A subject's attempts are added up. Turns without a subject are paired by their number."""
    chosen = (tasks.c.run_id if kind == "runs" else tasks.c.session_id) == one
    sums = (func.max(tasks.c.subject_path), summed(tasks.c.total_tokens), summed(tasks.c.cost_nanos))
    query = (
        select(tasks.c.subject_id, *sums).where(chosen, tasks.c.subject_id.is_not(None)).group_by(tasks.c.subject_id)
    )
    subjects: _Subjects = {key: (path or key, tokens, nanos) for key, path, tokens, nanos in connection.execute(query)}
    if kind == "sessions" and not subjects:
        turns = connection.execute(select(tasks.c.total_tokens, tasks.c.cost_nanos).where(chosen).order_by(*IN_ORDER))
        subjects = {f"turn {n}": (f"turn {n}", tokens, nanos) for n, (tokens, nanos) in enumerate(turns, 1)}
    return subjects


def _subject_change(a: tuple[Any, ...], b: tuple[Any, ...]) -> SubjectChange:
    return SubjectChange(
        subject=b[0],
        a_tokens=a[1],
        b_tokens=b[1],
        a_cost_usd=usd(a[2]),
        b_cost_usd=usd(b[2]),
        token_change=_difference(a[1], b[1]),
        cost_change_usd=usd(_difference(a[2], b[2])),
    )


def _movement(change: SubjectChange) -> tuple[float, int]:
    return abs(change.cost_change_usd or 0), abs(change.token_change or 0)


def _change(name: str, a: float | None, b: float | None) -> Change:
    change = _difference(a, b)
    return Change(name=name, a=a, b=b, change=change, change_pct=None if change is None or not a else 100 * change / a)


def _difference(a: Any, b: Any) -> Any:
    return None if a is None or b is None else round(b - a, 9)
