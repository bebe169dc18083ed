"""The record's side: which blocks of tasks have changed, and their rows as the copy holds them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from uuid import uuid4

from sqlalchemy import BigInteger, Connection, Select, cast, func, or_, select

from spanledger.ledger.figures import FIGURES
from spanledger.ledger.store.analytics.copy import COLUMNS
from spanledger.ledger.store.db.bulk import select_in
from spanledger.ledger.store.db.schema import BLOCK_SIZE, WHOLE_TASK, blocks, flags, settings, subtotals, tags, tasks
from spanledger.ledger.store.db.settings import get_setting, put_setting
from spanledger.ledger.store.queries.questions import KIND, OF_CALL, OF_TASK, Question, Spend

Versions = Mapping[int, int]
"""By block."""

_OFFERED, _GENERATION = "offered_to_copy_", "copy_generation"

_TASKS = select(tasks.c.id, *(func.coalesce(column, "") for column in OF_TASK.values()))
_SPEND = Spend(Question())
_SUBTOTALS = (
    select(
        *subtotals.c["task", "position", "tag_set", "started_ns"],
        *(func.coalesce(_SPEND.key(name), "") for name in (KIND, *OF_CALL, "user")),
        *subtotals.c[FIGURES],
    )
    .select_from(_SPEND.source)
    .order_by(*subtotals.primary_key)
)
_TAGS, _FLAGS = select(tags), select(*flags.c["task", "position", "flag", "count"])
_VERSIONS = select(blocks.c.block, blocks.c.version)
_TOMBSTONE = (1, *[None] * (len(COLUMNS) - 3))  # ClickHouse puts each column's default in the place of None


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
    """One for every number in these blocks, with the values of `copy.COLUMNS`."""
    if not versions:
        return []
    tag_sets, raised = (_by_part_of_task(_rows_in(connection, query, versions)) for query in (_TAGS, _FLAGS))
    spent: dict[int, list[Sequence[Any]]] = defaultdict(list)
    for key, position, tag_set, *values in _rows_in(connection, _SUBTOTALS, versions):
        spent[key].append((*values, tag_sets.get((key, tag_set), {}), raised.get((key, position), {})))
    found = {
        key: (0, *values, raised.get((key, WHOLE_TASK), {}), *map(list, zip(*spent[key], strict=True)))
        for key, *values in _rows_in(connection, _TASKS, versions)
    }
    return [
        (key, version, *found.get(key, _TOMBSTONE)) for block, version in versions.items() for key in keys_in(block)
    ]


def _rows_in(connection: Connection, query: Select[Any], chosen: Iterable[int]) -> Sequence[Any]:
    task = query.selected_columns[0]
    in_blocks = or_(*(task.between(keys[0], keys[-1]) for keys in map(keys_in, chosen)))
    return connection.execute(query.where(in_blocks)).all()


def _by_part_of_task(rows: Sequence[Any]) -> dict[tuple[int, int], dict[str, Any]]:
    found: dict[tuple[int, int], dict[str, Any]] = defaultdict(dict)
    for key, part, name, value in rows:
        found[key, part][name] = value
    return found


def version_offered(connection: Connection, copy_id: str) -> int:
    """A copy that has come further than this was filled from another ledger, or from this one before a restore."""
    return int(get_setting(connection, _OFFERED + copy_id) or 0)


def note_offer(connection: Connection, copy_id: str, version: int) -> None:
    name = _OFFERED + copy_id
    put_setting(connection, name, 0, if_new=True)
    is_earlier = cast(settings.c.body, BigInteger) < version
    connection.execute(settings.update().where(settings.c.name == name, is_earlier).values(body=str(version)))


def generation(connection: Connection) -> str:
    """The id of a copy begins with it. A copy of another generation may hold removed data, and must be replaced."""
    return get_setting(connection, _GENERATION)


def outdate_copies(connection: Connection) -> None:
    put_setting(connection, _GENERATION, f"{uuid4().hex}-")


def copies_filled(connection: Connection) -> tuple[bool, bool]:
    """Whether any copy was ever sent tasks, and whether one of this generation was."""
    names = connection.scalars(select(settings.c.name).where(settings.c.name.startswith(_OFFERED))).all()
    current = _OFFERED + generation(connection)
    return bool(names), any(name.startswith(current) for name in names)
