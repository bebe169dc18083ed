"""Budgets, their balances and their stops. Stored calls without a price get their stand-in on `rebuild`."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("spanledger_subtotals", sa.Column("stand_in_nanos", sa.BigInteger))
    op.create_table(
        "spanledger_budgets",
        *keys(sa.Text, "dimension", "period", "value"),
        sa.Column("max_cost_nanos", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "spanledger_balance_blocks",
        *keys(sa.Text, "dimension"),
        *keys(sa.BigInteger, "started_ns"),
        *keys(sa.Text, "value"),
        *keys(sa.BigInteger, "block"),
        sa.Column("spent_nanos", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("spanledger_balance_blocks_by_dimension", "spanledger_balance_blocks", ["dimension", "block"])
    op.create_table(
        "spanledger_balances",
        *balance_keys(),
        sa.Column("spent_nanos", sa.Double, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("spanledger_balances_by_version", "spanledger_balances", ["version"])
    op.create_table(
        "spanledger_budget_stops",
        *balance_keys(),
        *keys(sa.BigInteger, "trace"),
        sa.Column("count", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("spanledger_budget_stops_by_trace", "spanledger_budget_stops", ["trace"])


def balance_keys() -> list[sa.Column[Any]]:
    return [*keys(sa.Text, "dimension", "period"), *keys(sa.BigInteger, "started_ns"), *keys(sa.Text, "value")]


def keys(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, primary_key=True, autoincrement=False) for name in names]
