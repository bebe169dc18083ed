"""Processes of other formats may only store spans; repairs after the first release's; the size of each step."""

import logging
from itertools import groupby

import msgspec
import sqlalchemy as sa
from alembic import op
from xxhash import xxh3_64_intdigest

revision = "0006"
down_revision = "0005"

logger = logging.getLogger("spanledger")

BLOCK_SIZE = 256
BLOCKS_PER_MARK = 40
HAS_CHECKSUM = 0b100  # in the fifth byte of a Zstandard frame
SHAPELESS = "spanledger_tasks t WHERE shape IS NULL AND EXISTS (SELECT 1 FROM spanledger_subtotals WHERE task = t.id)"


def upgrade() -> None:
    connection = op.get_bind()
    op.add_column("spanledger_steps", sa.Column("chars", sa.BigInteger))
    shut_out_earlier_releases()
    add_noted_ns()
    # Only the first release, writing to format 0005, leaves these columns empty.
    signs = f"started_ns IS NULL OR id IN (SELECT trace FROM {SHAPELESS})"
    if connection.exec_driver_sql(f"SELECT 1 FROM spanledger_traces WHERE {signs} LIMIT 1").first():
        queue_first_releases_traces(connection, signs)
        repair_rows(connection)
    unnoted = sa.text("coalesce(noted_ns, 0) <> touched_ns")
    op.create_index(
        "spanledger_traces_by_noted_ns",
        "spanledger_traces",
        ["noted_ns", "id"],
        sqlite_where=unnoted,
        postgresql_where=unnoted,
    )
    mention_displaced_prices(connection)


def shut_out_earlier_releases() -> None:
    """From this format on, each transaction checks the format itself. The earlier releases do not.

    But they read a setting whenever they settle, sum or change prices, and delete links whenever they delete traces.
    Storing spans takes neither, so they can go on with that.
    """
    op.execute("ALTER TABLE spanledger_settings RENAME COLUMN value TO body")
    op.drop_index("spanledger_links_by_offers")
    op.rename_table("spanledger_links", "spanledger_trace_links")
    op.create_index("spanledger_trace_links_by_offers", "spanledger_trace_links", ["offers"])


def add_noted_ns() -> None:
    """Format 0003 noted nothing on arrival. That matters for traces that wait, and for those that gave no row."""
    op.add_column("spanledger_traces", sa.Column("noted_ns", sa.BigInteger, server_default="0"))
    has_no_row = " AND ".join(
        f"NOT EXISTS (SELECT 1 FROM spanledger_{table} WHERE trace = spanledger_traces.id)"
        for table in ("tasks", "run_events")
    )
    op.execute(
        "UPDATE spanledger_traces SET noted_ns ="
        f" CASE WHEN relevant = 1 AND run_id IS NULL AND {has_no_row} THEN NULL ELSE touched_ns END"
        " WHERE received = settled OR relevant = 0"
    )


def queue_first_releases_traces(connection: sa.Connection, signs: str) -> None:
    """They lack claims and call windows, so calls may have been counted twice. They are noted and settled again.

    So are the traces that are set aside: on PostgreSQL, the first release took the keys that theirs were to get.
    """
    of_format_0005 = f"SELECT min(touched_ns) FROM spanledger_traces WHERE awaits_root IS NOT NULL OR {signs}"
    chunks = connection.exec_driver_sql(
        "SELECT DISTINCT c.trace, substr(c.body, 5, 1) FROM spanledger_traces t"
        f" JOIN spanledger_fact_chunks c ON c.trace = t.id WHERE t.touched_ns >= ({of_format_0005})"
    )
    of_first_release = {trace for trace, header in chunks if header and not header[0] & HAS_CHECKSUM}
    queue = "UPDATE spanledger_traces SET noted_ns = 0, settled = 0 WHERE"
    op.execute(f"{queue} is_set_aside = 1 OR {signs}")
    if of_first_release:
        connection.execute(sa.text(f"{queue} id = :key"), [{"key": key} for key in sorted(of_first_release)])


def repair_rows(connection: sa.Connection) -> None:
    """What settling again would not mend, or not before another process sums the rows."""
    cells = connection.exec_driver_sql(
        "SELECT task, started_ns, provider, model, service, environment,"
        " llm_step_count + failed_llm_step_count > 0 OR input_tokens IS NOT NULL"
        f" FROM spanledger_subtotals WHERE task IN (SELECT id FROM {SHAPELESS}) ORDER BY task"
    )
    shapes = [{"key": key, "shape": shape_of(list(rows))} for key, rows in groupby(cells, lambda row: row.task)]
    if shapes:
        connection.execute(sa.text("UPDATE spanledger_tasks SET shape = :shape WHERE id = :key"), shapes)
    op.execute(
        "DELETE FROM spanledger_findings"
        " WHERE NOT EXISTS (SELECT 1 FROM spanledger_tasks WHERE id = spanledger_findings.task)"
    )
    if connection.dialect.name != "sqlite":
        last_keys = "(SELECT max(id) FROM spanledger_tasks), (SELECT last_value FROM spanledger_task_keys)"
        op.execute(f"SELECT setval('spanledger_task_keys', greatest({last_keys}))")
    in_use = f"SELECT block FROM spanledger_blocks UNION SELECT id / {BLOCK_SIZE} FROM spanledger_tasks"
    blocks = sorted(connection.exec_driver_sql(in_use).scalars())
    for first in range(0, len(blocks), BLOCKS_PER_MARK):
        body = msgspec.msgpack.encode([blocks[first : first + BLOCKS_PER_MARK]])
        connection.execute(sa.text("INSERT INTO spanledger_stale_sums (body) VALUES (:body)"), {"body": body})


def shape_of(rows: list[sa.Row[tuple[object, ...]]]) -> int:
    cells = {(row.started_ns // (86_400 * 10**9), *row[2:-1], bool(row[-1])) for row in rows}
    return xxh3_64_intdigest(repr(sorted(map(repr, cells))).encode()) >> 1


def mention_displaced_prices(connection: sa.Connection) -> None:
    """They stay stored and out of effect. To bring them back unasked could undo a removal that was meant."""
    query = "SELECT body FROM spanledger_settings WHERE name = 'displaced_prices'"
    if connection.exec_driver_sql(query).scalar():
        logger.warning(
            "A price file once replaced this ledger's prices. The earlier ones are not in effect."
            " This query gives them as a file for `spanledger prices import`: %s",
            query,
        )
