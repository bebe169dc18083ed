"""The `settings` table: named values that all processes on one ledger share."""

from sqlalchemy import Connection, select

from spanledger.ledger.store.db.schema import settings
from spanledger.ledger.store.db.statements import row_type, upsert_rows

PRICE_FILE = "price_file"
PRICE_TABLE = "price_table"
PRICE_STATE = "price_state"
WRITE_PROBE = "write_probe"
LAST_ROUND_SEQ = "last_round_seq"
LAST_BLOCK_VERSION = "last_block_version"
BALANCE_CURSOR = "balance_cursor"


def get_setting(connection: Connection, name: str) -> str:
    return connection.scalar(select(settings.c.body).where(settings.c.name == name)) or ""


def put_setting(connection: Connection, name: str, value: object, *, if_new: bool = False) -> None:
    on_conflict = "NOTHING" if if_new else "UPDATE SET body = excluded.body"
    row = row_type(settings)(name=name, body=str(value))
    upsert_rows(connection, settings, [row], f"ON CONFLICT (name) DO {on_conflict}")
