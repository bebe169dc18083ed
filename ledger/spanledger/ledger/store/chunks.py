"""Facts on disk: one compressed chunk for each trace in each commit."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec
import zstandard
from sqlalchemy import Connection, select

from spanledger.ledger.facts import Fact
from spanledger.ledger.store.bulk import insert_rows, select_in
from spanledger.ledger.store.schema import fact_chunks, traces

_DECODER = msgspec.msgpack.Decoder(list[Fact])


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_codecs = _Codecs()


def pack(facts: list[Fact]) -> bytes:
    return _codecs.compress(msgspec.msgpack.encode(facts))


def unpack(body: bytes) -> list[Fact]:
    return _DECODER.decode(_codecs.decompress(body))


@dataclass
class StoredTrace:
    key: int
    trace_id: bytes
    received: int
    settled: int
    old: list[Fact] = field(default_factory=list)
    new: list[Fact] = field(default_factory=list)
    """Received since the trace was last settled."""


def find_traces(connection: Connection, keys: Iterable[int]) -> list[StoredTrace]:
    query = select(traces.c.id, traces.c.trace_id, traces.c.received, traces.c.settled)
    return [StoredTrace(*row) for row in select_in(connection, query, traces.c.id, keys)]


def load_facts(connection: Connection, stored: list[StoredTrace], *, only_new: bool = False) -> None:
    """Up to each trace's `received`. Chunks that other writers have added since wait for the next time."""
    by_key = {trace.key: trace for trace in stored}
    query = select(fact_chunks)
    if only_new and stored:
        query = query.where(fact_chunks.c.received > min(trace.settled for trace in stored))
    for trace in stored:
        trace.old, trace.new = [], []
    for key, received, body in select_in(connection, query, fact_chunks.c.trace, by_key):
        trace = by_key[key]
        if trace.settled < received <= trace.received:
            trace.new += unpack(body)
        elif received <= trace.settled and not only_new:
            trace.old += unpack(body)


def replace_facts(connection: Connection, trace: StoredTrace, facts: list[Fact]) -> None:
    connection.execute(
        fact_chunks.delete().where(fact_chunks.c.trace == trace.key, fact_chunks.c.received <= trace.received)
    )
    insert_rows(connection, fact_chunks, [(trace.key, trace.received, pack(facts))])
