"""The record's side: which blocks of tasks have changed, and their rows as the copy holds them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from uuid import uuid4

from sqlalchemy import BigInteger, ColumnElement, Connection, Select, cast, func, or_, select

from spanledger.ledger.figures import TASK_FLAGS
from spanledger.ledger.store.analytics.layout import COLUMNS, MAY_BE_UNKNOWN, OF_SUBTOTALS
from spanledger.ledger.store.db.bulk import insert_rows, row_type, select_in
from spanledger.ledger.store.db.schema import BLOCK_SIZE, blocks, settings, subtotals, tags, tasks
from spanledger.ledger.store.db.settings import get_setting, put_setting
from spanledger.ledger.store.queries.questions import OF_CALL, OF_TASK

Versions = Mapping[int, int]
"""By block."""

_OFFERED, _GENERATION = "offered_to_copy_", "copy_generation"


def _of_subtotal(name: str) -> ColumnElement[Any]:
    if name in MAY_BE_UNKNOWN:
        return subtotals.c[name]
    return func.coalesce(subtotals.c[name], "" if name in OF_CALL else 0)


_TASKS = select(
    tasks.c.id,
    *(func.coalesce(column, "") for column in OF_TASK.values()),
    *(func.coalesce(tasks.c[name], 0) for name in TASK_FLAGS),
)
_TAGS = select(tags.c.task, tags.c.name, tags.c.value)
_SUBTOTALS = select(subtotals.c.task, *map(_of_subtotal, OF_SUBTOTALS))
_VERSIONS = select(blocks.c.block, blocks.c.version)
_DEFAULTS = [None] * (len(COLUMNS) - 3)  # ClickHouse puts each column's default in their place


def changed_after(connection: Connection, version: int, limit: int) -> Versions:
    """The earliest."""
    query = _VERSIONS.where(blocks.c.version > version).order_by(blocks.c.version).limit(limit)
    return {row.block: row.version for row in connection.execute(query)}


def count_changed_after(connection: Connection, version: int) -> int:
    return connection.scalar(select(func.count()).where(blocks.c.version > version)) or 0


def versions_of(connection: Connection, chosen: Iterable[int] | None = None) -> Versions:
    rows = connection.execute(_VERSIONS) if chosen is None else select_in(connection, _VERSIONS, blocks.c.block, chosen)
    return {row.block: row.version for row in rows}


def keys_in(block: int) -> range:
    return range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)


def rows_of(connection: Connection, versions: Versions) -> list[Sequence[Any]]:
    """One for every number in these blocks, with the values of `layout.COLUMNS`."""
    if not versions:
        return []
    found, tagged, spent = (_by_task(connection, query, versions) for query in (_TASKS, _TAGS, _SUBTOTALS))
    rows: list[Sequence[Any]] = []
    for block, version in versions.items():
        for key in keys_in(block):
            if key in found and key in spent:
                its_tags = zip(*tagged[key], strict=True) if key in tagged else ((), ())
                rows.append((key, version, 0, *found[key][0], *its_tags, *zip(*spent[key], strict=True)))
            else:
                rows.append((key, version, 1, *_DEFAULTS))
    return rows


def _by_task(connection: Connection, query: Select[Any], chosen: Iterable[int]) -> dict[int, list[Sequence[Any]]]:
    task = query.selected_columns[0]
    in_blocks = or_(*(task.between(keys[0], keys[-1]) for keys in map(keys_in, chosen)))
    found: dict[int, list[Sequence[Any]]] = defaultdict(list)
    for row in connection.execute(query.where(in_blocks)).all():
        found[row[0]].append(row[1:])
    return found


def version_offered(connection: Connection, copy_id: str) -> int:
    """A copy that has come further than this was filled from another ledger, or from this one before a restore."""
    return int(get_setting(connection, _setting(copy_id)) or 0)


def note_offer(connection: Connection, copy_id: str, version: int) -> None:
    name = _setting(copy_id)
    insert_rows(connection, settings, [row_type(settings)(name=name, body="0")], if_new=True)
    is_earlier = cast(settings.c.body, BigInteger) < version
    connection.execute(settings.update().where(settings.c.name == name, is_earlier).values(body=str(version)))


def _setting(copy_id: str) -> str:
    return f"{_OFFERED}{copy_id}"


def generation(connection: Connection) -> str:
    """The id of a copy begins with it. A copy of another generation may hold removed data, and must be replaced."""
    return get_setting(connection, _GENERATION)


def outdate_copies(connection: Connection) -> None:
    insert_rows(connection, settings, [row_type(settings)(name=_GENERATION, body="")], if_new=True)
    put_setting(connection, _GENERATION, f"{uuid4().hex}-")


def copies_filled(connection: Connection) -> tuple[bool, bool]:
    """Whether any copy was ever sent tasks, and whether one of this generation was."""
    names = connection.scalars(select(settings.c.name).where(settings.c.name.startswith(_OFFERED))).all()
    current = _setting(generation(connection))
    return bool(names), any(name.startswith(current) for name in names)
