"""Values that all processes on one ledger share."""

from sqlalchemy import Connection, select

from spanledger.ledger.store.db.schema import settings

PRICE_FILE = "price_file"
WRITE_PROBE = "write_probe"
LAST_ROUND_SEQ = "last_round_seq"
LAST_BLOCK_VERSION = "last_block_version"


def get_setting(connection: Connection, name: str) -> str:
    return connection.scalar(select(settings.c.body).where(settings.c.name == name)) or ""


def put_setting(connection: Connection, name: str, value: object) -> None:
    """Only in a transaction that excludes the other writers of this name."""
    if not connection.execute(settings.update().where(settings.c.name == name).values(body=str(value))).rowcount:
        connection.execute(settings.insert().values(name=name, body=str(value)))
