"""Turning result rows into records. A field is filled from the column of its name, and `sums` from the figures."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeVar

from msgspec import Struct
from sqlalchemy import Connection

from spanledger.ledger.figures import FIGURES
from spanledger.ledger.store.db.schema import tasks
from spanledger.ledger.sums import Sums

IN_ORDER = (tasks.c.started_ns, tasks.c.task_id)


class Queries:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection


class Record(Struct, gc=False):
    pass


_R = TypeVar("_R", bound=Record)


def records(kind: type[_R], rows: Sequence[Any]) -> list[_R]:
    """Makes a record of each row. A field that has no column keeps its default, so it must come last."""
    if not rows:
        return []
    at = {name: index for index, name in enumerate((*rows[0]._fields, "sums"))}
    places = [at[name] for name in kind.__struct_fields__ if name in at]
    # With a single index, `itemgetter` would give the bare value.
    fields = itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))
    if "sums" not in kind.__struct_fields__:
        return [kind(*fields(row)) for row in map(tuple, rows)]
    figures = itemgetter(*(at[name] for name in FIGURES if name in at))
    return [kind(*fields((*row, Sums(*figures(row))))) for row in map(tuple, rows)]


def raise_flags(sums: Mapping[tuple[Any, ...], Sums], rows: Iterable[Sequence[Any]]) -> None:
    """Sets the counts of flags on `sums`, from the rows of `flags_by` for the same keys."""
    for *keys, flag, count in rows:
        setattr(sums[tuple(keys)], flag, count)


def flagged_records(kind: type[_R], rows: Sequence[Any], raised: Sequence[Any]) -> list[_R]:
    """Makes records from the `rows` of `sums_by`, with the flags that `flags_by` gave for the same keys in `raised`."""
    found: list[Any] = records(kind, rows)
    if raised:
        key_count = len(raised[0]) - 2
        raise_flags({row[:key_count]: one.sums for row, one in zip(rows, found, strict=True)}, raised)
    return found


class StatusSums(Record):
    """The sums of the tasks in one run or session that have one status."""

    owner: str
    """The run's or the session's id."""
    status: str
    task_count: int
    timed_count: int
    """The number of tasks whose duration is known."""
    duration_ms: int | None
    started_ns: int
    ended_ns: int | None
    sums: Sums


class GroupSums(Record):
    keys: tuple[Any, ...]
    """The group's value for each of the question's dimensions."""
    task_count: int
    sums: Sums


def groups_from(lines: Iterable[Sequence[Any]]) -> list[GroupSums]:
    """Makes groups from the lines that `sums.py` describes. There must be one line for each group and flag."""
    groups, raised = {}, []
    for line in map(tuple, lines):
        (*keys, flag, count), figures = line[: -len(FIGURES)], line[-len(FIGURES) :]
        if count and flag:
            raised.append((*keys, flag, count))
        elif count:
            groups[tuple(keys)] = GroupSums(tuple(keys), count, Sums(*figures))
    raise_flags({keys: group.sums for keys, group in groups.items()}, raised)
    return list(groups.values())
