"""An index of calls that can be searched by id; claims under the names by which all spellings of a model agree."""

import json
from collections import defaultdict
from contextlib import suppress
from typing import Any
from zlib import crc32

import msgspec
import sqlalchemy as sa
from alembic import op
from xxhash import xxh3_64_intdigest

from spanledger.ledger.model_names import model_name

revision = "0007"
down_revision = "0006"

TRACES_PER_BLOCK = 4_096
SEVERAL = -1
LAST_RESORT = 2**62
TASKS_AT_ONCE = 20_000


class EarlierWindow(msgspec.Struct, array_like=True, gc=False):
    id: int
    start_ns: int
    length_ns: int
    resource: int = 0
    input: int | None = None
    is_root: bool = False
    output: int | None = None
    cached: int = 0
    is_linked: bool = False
    offset: int = 0
    version: int = 0


def upgrade() -> None:
    index = op.create_table(
        "spanledger_call_index",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("slot", "producer", "block", "needs_clues")),
        *(sa.Column(name, sa.LargeBinary, nullable=False) for name in ("response_ids", "tool_ids", "clues", "body")),
    )
    move_windows(op.get_bind(), index)
    op.create_index("spanledger_call_index_by_slot", "spanledger_call_index", ["slot", "producer"])
    op.create_index("spanledger_call_index_by_block", "spanledger_call_index", ["block"])
    claim_responses_again(op.get_bind())


def move_windows(connection: sa.Connection, index: sa.Table) -> None:
    """The earlier table stays, because processes of earlier formats write to it whenever they store spans."""
    decode = msgspec.msgpack.Decoder(list[EarlierWindow]).decode
    query = sa.text("SELECT slot, scope, trace, body FROM spanledger_call_windows WHERE trace BETWEEN :low AND :high")
    first, last = connection.exec_driver_sql("SELECT min(trace), max(trace) FROM spanledger_call_windows").one()
    for block in range((first or 0) // TRACES_PER_BLOCK, (last or 0) // TRACES_PER_BLOCK + 1):
        keys = {"low": block * TRACES_PER_BLOCK, "high": (block + 1) * TRACES_PER_BLOCK - 1}
        by_slot: dict[int, list[Any]] = defaultdict(list)
        for slot, producer, trace, body in connection.execute(query, keys):
            with suppress(msgspec.DecodeError):  # `rebuild` mends a damaged row
                by_slot[slot] += [(one.version, converted(one, trace, producer)) for one in decode(body)]
        rows = [{"slot": slot, "block": block, **packed(entries)} for slot, entries in by_slot.items() if entries]
        if rows:
            connection.execute(index.insert(), rows)
    op.execute("DELETE FROM spanledger_call_windows")


def converted(one: EarlierWindow, first_trace: int, producer: int) -> tuple[Any, ...]:
    """What it does not say is filled in so that it finds more candidates, and not fewer."""
    head = (first_trace + one.offset, one.start_ns, one.start_ns + one.length_ns, producer, one.id)
    if not one.resource:
        return head
    inputs = () if one.input is None else {one.input, one.input - one.cached}
    readings = [(tokens * 65_599 + (one.output or 0)) & 0x7FFFFFFF for tokens in inputs]
    is_vague = one.input is None or one.output is None
    return *head, is_vague, one.resource, producer, one.input, readings, bool(one.id), one.is_root, one.is_linked


def packed(entries: list[tuple[int, tuple[Any, ...]]]) -> dict[str, Any]:
    response_ids, tool_ids, clues = [], [], defaultdict(list)
    for _, (_, _, _, producer, id_hash, *of_model) in entries:
        if not of_model:
            tool_ids.append(id_hash)
            clues[producer].append(id_hash)
            continue
        is_vague, resource, _, _, readings, *_ = of_model
        response_ids.append(id_hash)
        clues[producer] += *readings, id_hash, resource, *((-id_hash, -resource) if is_vague else ())
    producer, *others = clues
    lists = {"response_ids": list(filter(None, response_ids)), "tool_ids": tool_ids, "clues": clues, "body": entries}
    counts = {"producer": SEVERAL if others else producer, "needs_clues": len(response_ids)}
    return counts | {name: msgspec.msgpack.encode(one) for name, one in lists.items()}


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
