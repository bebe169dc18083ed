"""Recomputing a table of sums for some blocks of tasks, or for some other keys."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import BigInteger, Column, ColumnElement, Connection, Insert, Select, Table, bindparam

from spanledger.ledger.store.db.bulk import batches, delete_in
from spanledger.ledger.store.db.schema import BLOCK_SIZE

BLOCK = bindparam("block", type_=BigInteger)
KEYS: Any = bindparam("keys", expanding=True)


def in_block(*task_keys: ColumnElement[Any]) -> list[ColumnElement[bool]]:
    """PostgreSQL does not carry a range over to the other side of a join, so each side names it."""
    return [(key >= BLOCK * BLOCK_SIZE) & (key < (BLOCK + 1) * BLOCK_SIZE) for key in task_keys]


def filling(table: Table, sums: Select[Any]) -> Insert:
    return table.insert().from_select(sums.selected_columns.keys(), sums)


def filling_a_block(table: Table, sums: Select[Any]) -> Insert:
    return filling(table, sums.add_columns(BLOCK.label("block")))


def refill(connection: Connection, fill: Insert, column: Column[Any], keys: Collection[Any]) -> None:
    """`fill` takes them as `KEYS`."""
    delete_in(connection, column, keys)
    for batch in batches(keys):
        connection.execute(fill, {"keys": batch})


def refill_blocks(connection: Connection, fill: Insert, blocks: Collection[int]) -> None:
    table: Any = fill.table
    delete_in(connection, table.c.block, blocks)
    for block in blocks:
        connection.execute(fill, {"block": block})
