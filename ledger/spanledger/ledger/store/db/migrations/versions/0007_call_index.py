"""An index of calls that can be searched by id; claims under the names by which all spellings of a model agree."""

import json
from typing import Any
from zlib import crc32

import sqlalchemy as sa
from alembic import op
from xxhash import xxh3_64_intdigest

from spanledger.ledger.model_names import model_name

revision = "0007"
down_revision = "0006"

LAST_RESORT = 2**62
TASKS_AT_ONCE = 20_000


def upgrade() -> None:
    op.create_table(
        "spanledger_call_index",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("slot", "producer", "block", "needs_clues")),
        *(sa.Column(name, sa.LargeBinary, nullable=False) for name in ("response_ids", "tool_ids", "clues", "body")),
    )
    op.create_index("spanledger_call_index_by_slot", "spanledger_call_index", ["slot", "producer"])
    op.create_index("spanledger_call_index_by_block", "spanledger_call_index", ["block"])
    # The earlier table stays, because processes of earlier formats write to it whenever they store spans.
    op.execute("DELETE FROM spanledger_call_windows")
    # Its windows say too little, so the index is filled from the facts before anything more is settled.
    op.execute("UPDATE spanledger_traces SET noted_ns = NULL WHERE relevant = 1 AND noted_ns = touched_ns")
    claim_responses_again(op.get_bind())


def claim_responses_again(connection: sa.Connection) -> None:
    """A claim's key holds its model's name. The claims of fetches stay, since no row tells which calls those were."""
    op.execute(f"DELETE FROM spanledger_claims WHERE key < 0 AND rank < {LAST_RESORT}")
    query = sa.text(
        "SELECT t.trace, t.trace_id, c.started_ns, c.request_id, c.name, c.input_tokens, c.output_tokens, c.details"
        " FROM spanledger_tasks t JOIN spanledger_calls c ON c.task = t.id WHERE t.id BETWEEN :low AND :high"
        " AND c.is_tool = 0 AND c.status = 'answered' AND c.request_id IS NOT NULL AND c.input_tokens > 0"
        " AND c.metric_key IS NULL"
    )
    first, last = connection.exec_driver_sql("SELECT min(id), max(id) FROM spanledger_tasks").one()
    for low in range(first or 0, (last or 0) + 1, TASKS_AT_ONCE):
        calls = connection.execute(query, {"low": low, "high": low + TASKS_AT_ONCE - 1})
        if not (claims := sorted(claim_of(*call) for call in calls)):
            continue
        insert = "INSERT INTO spanledger_claims (key, rank, tie_break, trace) {} ON CONFLICT DO NOTHING"
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql(insert.format("VALUES (?, ?, ?, ?)"), claims)
        else:
            arrays = f"SELECT * FROM unnest({', '.join(['%b::bigint[]'] * 4)})"
            connection.exec_driver_sql(insert.format(arrays), tuple(map(list, zip(*claims, strict=True))))


def claim_of(trace: int, trace_id: str, started_ns: int, response_id: str, *call: Any) -> tuple[int, int, int, int]:
    name, input, output, details = call
    for extra in json.loads(details).get("passes", ()) if details else ():  # a row's counts include them
        input, output = input - (extra["input_tokens"] or 0), output and output - (extra["output_tokens"] or 0)
    text = f"{response_id}\0{model_name(name or '').identity}\0{input}\0{output}"
    return ~(xxh3_64_intdigest(text.encode()) >> 1), started_ns // 2, crc32(bytes.fromhex(trace_id)), trace
