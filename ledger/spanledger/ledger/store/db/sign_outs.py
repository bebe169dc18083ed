"""The page's sign-ins that have been ended. They are rows of `settings`, so every server of a ledger sees them."""

from collections.abc import Collection

from sqlalchemy import BigInteger, Connection, case, cast, select

from spanledger.ledger.store.db.schema import settings
from spanledger.ledger.store.db.settings import put_setting

_PREFIX = "signed_out:"


def record_sign_outs(connection: Connection, ids: Collection[str], now_s: int, kept_s: int) -> None:
    """Also forgets those that were recorded more than `kept_s` ago."""
    # Other settings are not numbers, and only CASE keeps PostgreSQL from casting them.
    recorded_s = case((settings.c.name.startswith(_PREFIX, autoescape=True), cast(settings.c.body, BigInteger)))
    connection.execute(settings.delete().where(recorded_s < now_s - kept_s))
    for one in sorted(ids):
        put_setting(connection, _PREFIX + one, now_s)


def signed_out_among(connection: Connection, ids: Collection[str]) -> set[str]:
    found = connection.scalars(select(settings.c.name).where(settings.c.name.in_([_PREFIX + one for one in ids])))
    return {name.removeprefix(_PREFIX) for name in found}
