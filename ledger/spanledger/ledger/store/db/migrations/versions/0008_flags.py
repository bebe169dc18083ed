"""Flags in one sparse table; a subtotal for every task; calls' users, tags, tiers and tools; gaps' sizes."""

import re
from importlib import import_module
from typing import Any

import msgspec
import sqlalchemy as sa
from alembic import op
from xxhash import xxh3_64_intdigest

revision = "0008"
down_revision = "0007"

views = import_module("spanledger.ledger.store.db.migrations.versions.0003_views")

TOKENS = ["input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens", "reasoning_tokens"]
COUNTS = ["cache_saving_nanos", "llm_step_count", "failed_llm_step_count", "tool_call_count"]
FIGURES = [*TOKENS, "cost_nanos", *COUNTS]
SIZES = ["missing_nanos", "sized_gaps"]
CALL_GAPS = ["calls_without_usage", "unpriced_calls", "cut_off_calls", "unread_usage"]
CAVEATS = ["calls_without_cache_detail", "calls_priced_by_name", "calls_at_assumed_rate", "possible_duplicates"]
TASK_GAPS = ["dropped_spans", "calls_without_parent", "unaccounted_tokens", "subagents_without_calls"]
MODEL_KEYS = ["provider", "model", "model_family", "service", "environment"]
BITS_OF_NO_OWN_GAP = 0b11_1001_1100  # a call's caveats, and its missing parent
BLOCK_SIZE, BLOCKS_PER_MARK = 256, 40


def upgrade() -> None:
    connection = op.get_bind()
    in_sqlite = connection.dialect.name == "sqlite"
    if in_sqlite:
        op.execute("PRAGMA legacy_alter_table = ON")  # or views would keep their tables from being replaced
    state_zeros()
    split_subtotals(connection)
    add_payers()
    add_tiers_tools_and_sizes()
    replace_views(in_sqlite)
    op.drop_table("spanledger_old_tags")
    for table, more, options in (("tasks", [], {}), ("run_blocks", ["total_tokens"], {"sqlite_with_rowid": False})):
        with op.batch_alter_table(f"spanledger_{table}", table_kwargs=options) as batch:
            for name in (*CALL_GAPS, *CAVEATS, *TASK_GAPS, *more):
                batch.drop_column(name)
    replace_sums(connection)
    if in_sqlite:
        op.execute("PRAGMA legacy_alter_table = OFF")


def tag_set() -> sa.Column[int]:
    return sa.Column("tag_set", sa.Integer, nullable=False, server_default="0")


def columns(kind: Any, *names: str, **options: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, autoincrement=False, **options) for name in names]


def sum_columns(*names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, sa.Double if name.endswith("_nanos") else sa.BigInteger) for name in names]


def state_zeros() -> None:
    """A refused request, and a task that failed before any was billed, cost 0. A task keeps no false 0."""
    no_spend = " AND ".join(f"coalesce({name}, 0) = 0" for name in ("input_tokens", "output_tokens", "cost_nanos"))
    op.execute(
        f"UPDATE spanledger_calls SET {' = 0, '.join(TOKENS)} = 0, cost_nanos = 0"
        f" WHERE is_tool = 0 AND status = 'failed' AND {no_spend} AND lacks = 0"
    )
    ended_early = "status IN ('failed', 'cancelled') AND dropped_spans + unaccounted_tokens = 0"
    op.execute(
        f"UPDATE spanledger_tasks SET {' = NULL, '.join(TOKENS)} = NULL, total_tokens = 0, cost_nanos = 0"
        f" WHERE llm_step_count + {' + '.join(CALL_GAPS)} = 0 AND {no_spend}"
        f" AND (cost_nanos = 0 OR failed_llm_step_count > 0 OR {ended_early})"
    )
    op.execute("UPDATE spanledger_tasks SET cost_nanos = NULL WHERE cost_nanos = 0 AND unpriced_calls > 0")


def split_subtotals(connection: sa.Connection) -> None:
    """Into their figures and their flags."""
    op.rename_table("spanledger_subtotals", "spanledger_old_subtotals")
    keys = ("task", "position")
    op.create_table(
        "spanledger_subtotals",
        *columns(sa.BigInteger, *keys, primary_key=True),
        *columns(sa.BigInteger, "started_ns", nullable=False),
        *columns(sa.Text, "kind", nullable=False),
        *columns(sa.Text, *MODEL_KEYS, "tier", "agent", "node", "tool", "user_id"),
        tag_set(),
        *columns(sa.BigInteger, *FIGURES, *SIZES),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "spanledger_flags",
        *columns(sa.BigInteger, *keys, primary_key=True),
        *columns(sa.Text, "flag", primary_key=True),
        *columns(sa.Integer, "is_gap", nullable=False),
        *columns(sa.BigInteger, "count", nullable=False),
        sqlite_with_rowid=False,
    )
    row = "rowid" if connection.dialect.name == "sqlite" else "ctid"
    position = f"row_number() OVER (PARTITION BY task ORDER BY {row}) - 1"
    is_of_model = "llm_step_count + failed_llm_step_count > 0 OR input_tokens IS NOT NULL"
    kept = ", ".join(["task", "started_ns", *MODEL_KEYS, "agent", "node", *FIGURES])
    op.execute(
        f"INSERT INTO spanledger_subtotals (position, kind, {kept}) SELECT {position},"
        f" CASE WHEN {is_of_model} THEN 'model' ELSE 'other' END, {kept} FROM spanledger_old_subtotals"
    )
    of_calls = {name: name for name in (*CALL_GAPS, *CAVEATS)}
    flagged = f"task IN (SELECT id FROM spanledger_tasks WHERE {' + '.join(of_calls)} > 0)"
    copy_flags(f"SELECT *, {position} AS position FROM spanledger_old_subtotals WHERE {flagged}", of_calls)
    of_tasks = {"open_tasks": "CASE WHEN status = 'open' THEN 1 END"} | {name: name for name in TASK_GAPS}
    flagged = f"status = 'open' OR {' + '.join(TASK_GAPS)} > 0"
    copy_flags(f"SELECT *, id AS task, -1 AS position FROM spanledger_tasks WHERE {flagged}", of_tasks)
    op.drop_table("spanledger_old_subtotals")
    add_subtotals_of_tasks_without_calls(connection)


def copy_flags(rows: str, counts: dict[str, str]) -> None:
    names = " UNION ALL ".join(f"SELECT '{name}' AS flag, {int(name not in CAVEATS)} AS is_gap" for name in counts)
    count = " ".join(["CASE flag", *(f"WHEN '{name}' THEN {value}" for name, value in counts.items()), "END"])
    op.execute(
        f"INSERT INTO spanledger_flags SELECT task, position, flag, is_gap, {count}"
        f" FROM ({rows}) AS raised CROSS JOIN ({names}) AS known WHERE {count} > 0"
    )


def add_subtotals_of_tasks_without_calls(connection: sa.Connection) -> None:
    lacking = "FROM spanledger_tasks t WHERE NOT EXISTS (SELECT 1 FROM spanledger_subtotals WHERE task = t.id)"
    cells = connection.exec_driver_sql(f"SELECT id, started_ns / {86_400 * 10**9}, service, environment {lacking}")
    shapes = [{"key": key, "shape": xxh3_64_intdigest(repr(cell).encode()) >> 1} for key, *cell in cells]
    if shapes:
        connection.execute(sa.text("UPDATE spanledger_tasks SET shape = :shape WHERE id = :key"), shapes)
    kept = ", ".join(["started_ns", "service", "environment", "cost_nanos", *COUNTS])
    op.execute(
        f"INSERT INTO spanledger_subtotals (task, position, kind, {kept}) SELECT id, 0, 'task', {kept} {lacking}"
    )


def add_payers() -> None:
    op.add_column("spanledger_calls", sa.Column("user_id", sa.Text))
    for table in ("calls", "tasks"):
        op.add_column(f"spanledger_{table}", tag_set())
    op.rename_table("spanledger_tags", "spanledger_old_tags")
    op.create_table(
        "spanledger_tags",
        *columns(sa.BigInteger, "task", primary_key=True),
        *columns(sa.Integer, "tag_set", primary_key=True),
        *columns(sa.Text, "name", primary_key=True),
        *columns(sa.Text, "value", nullable=False),
        sqlite_with_rowid=False,
    )
    op.execute("INSERT INTO spanledger_tags SELECT task, 0, name, value FROM spanledger_old_tags")


def add_tiers_tools_and_sizes() -> None:
    """Stored rows get NULL, so they have no tier and no tool, and their gaps have no size."""
    for table, added in (
        ("calls", [*columns(sa.Text, "tier", "tool"), *columns(sa.BigInteger, "missing_nanos")]),
        ("tasks", columns(sa.BigInteger, *SIZES)),
        ("run_blocks", sum_columns(*SIZES)),
    ):
        for column in added:
            op.add_column(f"spanledger_{table}", column)


def replace_views(in_sqlite: bool) -> None:
    sql = views.SQLITE if in_sqlite else views.POSTGRESQL
    gather = "json_group_object(g.name, g.value)" if in_sqlite else "coalesce(jsonb_object_agg(g.name, g.value), '{}')"
    tags = f"(SELECT {gather} FROM spanledger_tags g WHERE g.task = t.id AND g.tag_set = ROW.tag_set) AS tags"
    gaps = "FROM spanledger_flags f WHERE f.task = t.id AND f.is_gap = 1"
    is_settled = "NOT EXISTS (SELECT 1 FROM spanledger_run_events e WHERE e.kind = 'unsettled' AND e.trace = t.trace)"
    complete = f"(NOT EXISTS (SELECT 1 {gaps}) AND {is_settled}) AS complete"
    are_sized = f"(SELECT coalesce(sum(f.count), 0) {gaps}) = coalesce(t.sized_gaps, 0) AND {is_settled}"
    missing = f"CASE WHEN {are_sized} THEN coalesce(t.missing_nanos, 0) / 1e9 END AS missing_cost_usd"
    stated = [f"CASE WHEN total_tokens = 0 THEN 0 ELSE {name} END" for name in TOKENS]
    tokens = f"{stated[0]} AS total_input_tokens, {stated[1]} AS total_output_tokens, total_tokens"
    tokens += "".join(f", {figure} AS {name}" for figure, name in zip(stated[2:], TOKENS[2:], strict=True))
    rows = re.sub(r"(?s)\(status <> 'open'.*? AS complete", complete, views.usage_rows(sql))
    rows = re.sub(r"(?s)input_tokens AS total_input_tokens.*?reasoning_tokens", tokens, rows)
    more = f"t.service, t.environment, t.user_id, {tags.replace('ROW', 't')}, {missing}"
    rows = rows.replace("AS steps\n", f"AS steps, {more}\n")
    own = "".join(f"nullif(coalesce(c.{name}, t.{name}), '') AS {name}, " for name in ("service", "environment"))
    own += f"coalesce(c.user_id, t.user_id) AS user_id, {tags.replace('ROW', 'c')}, c.node, "
    own += "CASE WHEN c.tier = '' THEN 'standard' ELSE c.tier END AS tier, "
    own += "CASE WHEN c.tool = '' THEN c.name ELSE c.tool END AS tool, "
    has_no_gap = f"(c.lacks | {BITS_OF_NO_OWN_GAP}) = {BITS_OF_NO_OWN_GAP} AND c.status <> 'cut_off'"
    own += f"coalesce(c.missing_nanos, CASE WHEN {has_no_gap} THEN 0 END) / 1e9 AS missing_cost_usd"
    calls = views.usage_calls(sql).replace("c.error_message\n", f"c.error_message, {own}\n")
    for name, definition in (("usage_rows", rows), ("usage_calls", calls)):
        if in_sqlite:
            op.execute(f"DROP VIEW {name}")
        # Replacing keeps the grants, and the views that users have built on these.
        op.get_bind().exec_driver_sql(definition if in_sqlite else definition.replace("CREATE", "CREATE OR REPLACE"))


def replace_sums(connection: sa.Connection) -> None:
    """They are filled before the first answer."""
    day, cell, sums = ["started_ns", "shape"], ["kind", *MODEL_KEYS, "tier"], [*FIGURES, *SIZES]
    for table, required, texts, figures, numbers, indexes in (
        ("flag_blocks", ["block"], ["run_id", "status"], [], [], [["block"], ["run_id"]]),
        ("model_blocks", ["block"], ["run_id", "provider", "model"], sums, [], [["block"], ["run_id"]]),
        ("day_blocks", ["block", *day], cell, sums, [], [["block"], ["started_ns", "block"]]),
        ("days", day, cell, sums, ["first_block", "last_block"], [["started_ns"]]),
    ):
        op.execute(f"DROP TABLE IF EXISTS spanledger_{table}")
        op.create_table(
            f"spanledger_{table}",
            *columns(sa.BigInteger, *required, nullable=False),
            *columns(sa.Text, *texts, "flag"),
            *sum_columns("count", *figures, *numbers),
        )
        for index in indexes:
            op.create_index(f"spanledger_{table}_by_{index[0]}", f"spanledger_{table}", index)
    blocks = sorted(connection.exec_driver_sql(f"SELECT DISTINCT id / {BLOCK_SIZE} FROM spanledger_tasks").scalars())
    for first in range(0, len(blocks), BLOCKS_PER_MARK):
        body = msgspec.msgpack.encode([blocks[first : first + BLOCKS_PER_MARK]])
        connection.execute(sa.text("INSERT INTO spanledger_stale_sums (body) VALUES (:body)"), {"body": body})
