"""The tags and the values that the ledger holds."""

from typing import Any

from sqlalchemy import Select, func, select, union_all

from spanledger.ledger.store.db.schema import days, subtotals, tags, tasks
from spanledger.ledger.store.queries.base import Queries
from spanledger.ledger.store.queries.questions import OF_TASK, TAG


class DimensionQueries(Queries):
    def tags(self, limit: int) -> list[str]:
        """As dimensions, the commonest first."""
        return [f"{TAG}{name}" for name in self._commonest(select(tags.c.name.label("value")), limit)[0]]

    def has_any(self, dimension: str) -> bool:
        return self._connection.scalar(_values(dimension).limit(1)) is not None

    def among(self, dimension: str, wanted: set[str]) -> set[str]:
        """Those of the values that exist. It stops reading once it has seen them all."""
        values, found = _values(dimension), set[str]()
        while missing := wanted - found:
            if (one := self._connection.scalar(values.where(values.selected_columns[0].in_(missing)).limit(1))) is None:
                break
            found.add(one)
        return found

    def values(self, dimension: str, limit: int) -> tuple[list[str], int]:
        """The commonest, and how many there are."""
        return self._commonest(_values(dimension), limit)

    def _commonest(self, values: Select[Any], limit: int) -> tuple[list[str], int]:
        value = values.subquery().c.value
        query = select(value, func.count().over()).group_by(value).order_by(func.count().desc(), value)
        rows = self._connection.execute(query.limit(limit)).all()
        return [row[0] for row in rows], rows[0][1] if rows else 0


def _values(dimension: str) -> Select[Any]:
    if dimension.startswith(TAG):
        return select(tags.c.value).where(tags.c.name == dimension[len(TAG) :])
    if dimension == "user":
        column = union_all(select(tasks.c.user_id), select(subtotals.c.user_id)).subquery().c.user_id
    elif dimension in days.c:
        column = select(days.c[dimension]).where(days.c.flag.is_(None)).subquery().c[0]
    else:
        column = OF_TASK[dimension] if dimension in OF_TASK else subtotals.c[dimension]
    return select(column.label("value")).where(column.is_not(None))
