"""The `settings` table: named values that all processes on one ledger share."""

from typing import NamedTuple

from sqlalchemy import Connection, Text, case, cast, literal_column, select

from spanledger.ledger.store.db.schema import settings
from spanledger.ledger.store.db.statements import row_type, upsert_rows

PRICE_FILE = "price_file"
PRICE_TABLE = "price_table"
PRICE_STATE = "price_state"
WRITE_PROBE = "write_probe"
LAST_ROUND_SEQ = "last_round_seq"
LAST_BLOCK_VERSION = "last_block_version"
BALANCE_CURSOR = "balance_cursor"

# PostgreSQL's `xmin` changes with each write of a row, so a long price file need not cross the network to be compared.
_XMIN = case((settings.c.name == BALANCE_CURSOR, settings.c.body), else_=cast(literal_column("xmin"), Text))
_MARKS = {
    dialect: select(settings.c.name, mark).where(settings.c.name.in_([PRICE_FILE, PRICE_STATE, BALANCE_CURSOR]))
    for dialect, mark in (("sqlite", settings.c.body), ("postgresql", _XMIN))
}


class ChangeMarks(NamedTuple):
    """Values that change whenever something does that running processes follow."""

    balance_cursor: str
    prices: dict[str, str]


def change_marks(connection: Connection) -> ChangeMarks:
    marks = {row[0]: row[1] for row in connection.execute(_MARKS[connection.dialect.name])}
    return ChangeMarks(marks.pop(BALANCE_CURSOR, ""), marks)


def get_setting(connection: Connection, name: str) -> str:
    return connection.scalar(select(settings.c.body).where(settings.c.name == name)) or ""


def put_setting(connection: Connection, name: str, value: object, *, if_new: bool = False) -> None:
    on_conflict = "NOTHING" if if_new else "UPDATE SET body = excluded.body"
    row = row_type(settings)(name=name, body=str(value))
    upsert_rows(connection, settings, [row], f"ON CONFLICT (name) DO {on_conflict}")
