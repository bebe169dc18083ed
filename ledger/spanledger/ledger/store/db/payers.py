"""Reading whose spend a row of `subtotals` or `calls` is."""

from typing import Any

from sqlalchemy import ColumnElement, FromClause, func

from spanledger.ledger.payers import TAG_PREFIX
from spanledger.ledger.store.db.schema import subtotals, tags, tasks

SUBTOTALS_OF_TASKS = subtotals.join(tasks, tasks.c.id == subtotals.c.task)


def with_tag(source: FromClause, rows: FromClause, dimension: str) -> tuple[FromClause, ColumnElement[Any]]:
    """Joins a tag to the `rows` in `source`. Returns the join and the tag's value."""
    tag = tags.alias()
    is_of_row = (tag.c.task == rows.c.task) & (tag.c.tag_set == rows.c.tag_set)
    return source.outerjoin(tag, is_of_row & (tag.c.name == dimension.removeprefix(TAG_PREFIX))), tag.c.value


def user_of(rows: FromClause) -> ColumnElement[Any]:
    return func.coalesce(rows.c.user_id, tasks.c.user_id)
