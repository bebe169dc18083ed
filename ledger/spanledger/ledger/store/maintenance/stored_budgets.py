"""Setting and removing the ledger's budgets."""

import time

from sqlalchemy import ColumnElement

from spanledger.ledger.budgets import Account, period_at
from spanledger.ledger.errors import BadInput
from spanledger.ledger.store.balances import begin_generation, budgeted_dimensions, forget_balances, refresh_balances
from spanledger.ledger.store.db.database import Database
from spanledger.ledger.store.db.schema import BLOCK_SIZE, budgets
from spanledger.ledger.store.queries.questions import TimeRange, task_keys_near

MAX_DIMENSIONS = 16  # each is one more set of sums to keep up


def change_budget(database: Database, account: Account, max_cost_nanos: int | None) -> int | None:
    with database.summing(one_snapshot=True) as connection:
        dimensions = budgeted_dimensions(connection)
        before: int | None = connection.scalar(
            budgets.delete().where(*_is(account)).returning(budgets.c.max_cost_nanos)
        )
        if max_cost_nanos is not None:
            connection.execute(budgets.insert(), {**account._asdict(), "max_cost_nanos": max_cost_nanos})
        if account.dimension not in budgeted_dimensions(connection):
            forget_balances(connection, account.dimension)
        elif account.dimension not in dimensions:
            if len(dimensions) == MAX_DIMENSIONS:
                raise BadInput(f"Budgets can select by {MAX_DIMENSIONS} different dimensions and tags at most.")
            # What the month has spent so far counts too, and in this transaction, so no process sees a part of it.
            keys = task_keys_near(connection, TimeRange(period_at("month", time.time_ns())[0])) or range(0)
            refresh_balances(connection, [account.dimension], range(keys.start // BLOCK_SIZE, keys.stop // BLOCK_SIZE))
        begin_generation(connection)
    return before


def _is(account: Account) -> list[ColumnElement[bool]]:
    return [budgets.c[name] == value for name, value in account._asdict().items()]
