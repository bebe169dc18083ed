"""A question about spend, in ClickHouse's SQL. It means what `queries.usage` means."""

from collections.abc import Iterable, Sequence
from typing import Any

from spanledger.ledger.accounting.tasks.subtotals import NS_PER_DAY, NS_PER_MINUTE
from spanledger.ledger.figures import FIGURES
from spanledger.ledger.store.analytics.connection import ClickHouse
from spanledger.ledger.store.queries.questions import OF_MODEL, OF_TASK, PERIODS, TAG, Filter, GroupKey, Question
from spanledger.ledger.store.queries.records import GroupSums
from spanledger.ledger.sums import Sums

_PERIOD_STARTS = {
    "hour": f"started_ns - started_ns % {60 * NS_PER_MINUTE}",
    "day": f"started_ns - started_ns % {NS_PER_DAY}",
    "month": "toInt64(toUnixTimestamp64Second(toDateTime64(formatDateTime("
    "fromUnixTimestamp64Nano(started_ns, 'UTC'), '%Y-%m-01'), 0, 'UTC'))) * 1000000000",
}
# The default of 1 MB holds so few of these wide rows that the work for each portion would add a third.
_SETTINGS = "preferred_block_size_bytes = 32000000, do_not_merge_across_partitions_select_final = 1"


def groups(clickhouse: ClickHouse, table: str, question: Question, task_keys: range | None) -> list[GroupSums]:
    """`task_keys` holds every task with spend in the question's period."""
    query = _Query(question)
    found = []
    for row in clickhouse.rows(query.text(table, task_keys), query.parameters):
        *keys, task_count, flags_of_tasks, flags_of_calls = row[: -len(FIGURES)]
        if task_count:
            sums = Sums(*row[-len(FIGURES) :], **flags_of_tasks, **flags_of_calls)
            found.append(GroupSums(tuple(None if key == "" else key for key in keys), task_count, sums))
    return found


class _Query:
    """Users' text goes into `parameters`, and never into the query."""

    def __init__(self, question: Question) -> None:
        self._question = question
        self.parameters: dict[str, Any] = {}

    def text(self, table: str, task_keys: range | None) -> str:
        dimensions = {f"key_{at}": name for at, name in enumerate(self._question.dimensions)}
        of_spend = {key: self._array(name) for key, name in dimensions.items() if name not in OF_TASK}
        # A name of low cardinality is quicker to repeat for each subtotal.
        of_task = [f"toLowCardinality(`{name}`) AS {key}" for key, name in dimensions.items() if name in OF_TASK]
        keys, matches = list(dimensions), self._matches()
        unrolled = {**of_spend, **{f"one_{name}": f"`spend.{name}`" for name in (*FIGURES, "flags")}}
        unrolled |= {"matches": matches} if matches else {}
        # A task, and its own gaps, count with the first of its subtotals in each group.
        alike = [*of_spend, *(["matches"] if matches else [])]
        unrolled["nth"] = f"arrayEnumerateUniq({', '.join(alike)})" if alike else "arrayEnumerate(`spend.agent`)"
        figures = ["countIf(nth = 1)", "sumMapIf(flags, nth = 1)", "sumMap(one_flags)", *map(_sum, FIGURES)]
        arrays = [f"{array} AS {name}" for name, array in unrolled.items()]
        return f"""
            SELECT {", ".join([*keys, *figures])}
            FROM (
                SELECT {", ".join([*of_task, "flags", *arrays])}
                FROM {table} FINAL WHERE {" AND ".join(self._conditions_on_task(task_keys)) or "true"}
            )
            ARRAY JOIN {", ".join(unrolled)}
            {"WHERE matches" if matches else ""} {f"GROUP BY {', '.join(keys)}" if keys else ""}
            SETTINGS {_SETTINGS}"""

    def _conditions_on_task(self, task_keys: range | None) -> list[str]:
        filters, run_id = self._question.filters, self._question.window.run_id
        found = [self._admits(one, f"`{one.dimension}`") for one in filters if one.dimension in OF_TASK]
        found += [] if run_id is None else [f"run = {self._bound(run_id, 'String')}"]
        return found if task_keys is None else [*found, f"task >= {task_keys.start}", f"task < {task_keys.stop}"]

    def _matches(self) -> str | None:
        """An array that says of each subtotal whether the question asks about it. None if it asks about all."""
        window = self._question.window
        filters = [one for one in self._question.filters if one.dimension not in OF_TASK]
        found = [self._admits(one, self._value(one.dimension)) for one in filters]
        columns = [_column_of(one.dimension) for one in filters]
        for comparison, time_ns in ((">=", window.since_ns), ("<", window.until_ns)):
            if time_ns is not None:
                found.append(f"started_ns {comparison} {time_ns:d}")
                columns.append("started_ns")
        if any(one.dimension in OF_MODEL for one in filters):
            found.append("kind = 'model'")
            columns.append("kind")
        return _for_each_subtotal(f"toUInt8({' AND '.join(found)})", columns) if found else None

    def _array(self, dimension: str) -> str:
        column = _column_of(dimension)
        return f"`spend.{column}`" if column == dimension else _for_each_subtotal(self._value(dimension), [column])

    def _value(self, dimension: str) -> str:
        """That of one subtotal."""
        if dimension.startswith(TAG):
            return f"tags[{self._bound(dimension.removeprefix(TAG), 'String')}]"
        return _PERIOD_STARTS.get(dimension, dimension)

    def _admits(self, one: Filter, value: str) -> str:
        kind = "Array(Int64)" if one.dimension in PERIODS else "Array(String)"
        sides = (("IN", one.allowed), ("NOT IN", one.excluded))
        found = [f"({value}) {operator} {self._bound(_listed(keys), kind)}" for operator, keys in sides if keys]
        return " AND ".join(found) or "true"

    def _bound(self, value: Any, kind: str) -> str:
        name = f"p{len(self.parameters)}"
        self.parameters[name] = value
        return f"{{{name}:{kind}}}"


def _column_of(dimension: str) -> str:
    return "tags" if dimension.startswith(TAG) else "started_ns" if dimension in PERIODS else dimension


def _sum(name: str) -> str:
    """Money is summed as a double, as in the record."""
    return f"sum(toFloat64(one_{name}))" if name.endswith("_nanos") else f"sum(one_{name})"


def _listed(keys: Iterable[GroupKey]) -> list[GroupKey]:
    return ["" if key is None else key for key in keys]


def _for_each_subtotal(expression: str, columns: Sequence[str]) -> str:
    names = list(dict.fromkeys(columns))
    return f"arrayMap(({', '.join(names)}) -> {expression}, {', '.join(f'`spend.{name}`' for name in names)})"
