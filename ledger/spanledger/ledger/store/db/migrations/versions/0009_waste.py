"""Each subtotal's waste, and its sums for runs and for days. Stored tasks get theirs on `rebuild`."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

MODEL_KEYS = ["provider", "model", "model_family", "tier", "agent", "service", "environment"]


def upgrade() -> None:
    op.create_table(
        "spanledger_waste",
        *columns(sa.BigInteger, "task", "position", primary_key=True),
        *columns(sa.Text, "kind_json", primary_key=True),
        *columns(sa.BigInteger, "finding", "call_count", "cost_nanos", "missing_nanos", "place"),
        sqlite_with_rowid=False,
    )
    for table, key, keys in (
        ("run_waste", sa.Column("run_id", sa.Text), ["provider", "model", "agent"]),
        ("day_waste", sa.Column("started_ns", sa.BigInteger), MODEL_KEYS),
    ):
        op.create_table(
            f"spanledger_{table}",
            *columns(sa.BigInteger, "block", nullable=False),
            key,
            *columns(sa.Text, *keys, "kind_json"),
            *columns(sa.BigInteger, "finding", "call_count", "place", "last_task"),
            *columns(sa.Double, "cost_nanos", "missing_nanos"),
        )
        for name in ("block", key.name):
            op.create_index(f"spanledger_{table}_by_{name}", f"spanledger_{table}", [name])


def columns(kind: Any, *names: str, **options: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, autoincrement=False, **options) for name in names]
