"""Loading and rewriting what is stored of a trace: its facts, its message text and its filing.

Facts lie in chunks, one for each trace in each commit. A trace's redacted spans have a chunk of their own, which is how
their repeats and their tasks' late spans are recognised. A trace's filing is the run and the session that its spans
name. It is noted on arrival, in case the trace never gives a usage row.
"""

import json
import re
import threading
from collections.abc import Collection, Container, Iterable, Mapping
from contextlib import suppress
from zlib import crc32

import msgspec
import zstandard
from sqlalchemy import Connection, bindparam, func, select

from spanledger.ledger.accounting.redaction import (
    Pseudonyms,
    SpanKey,
    is_pseudonym,
    messages_of,
    redact_late_spans,
    span_key,
)
from spanledger.ledger.facts import Fact
from spanledger.ledger.store.db.schema import fact_chunks, messages, traces
from spanledger.ledger.store.db.statements import delete_in, insert_rows, row_type, select_in

ChunkRow, MessageRow = row_type(fact_chunks), row_type(messages)
_REDACTED = -1
"""The `received` of the chunk that holds a trace's redacted spans."""

_SHORT_BYTES = 512
_FRAME_HEADER = zstandard.FRAME_HEADER  # no MessagePack array begins so
_CRC_OF_INTACT = 0x2144DF1C  # the CRC-32 of any bytes that end in their own CRC-32
_DECODER = msgspec.msgpack.Decoder(list[Fact])
_TRACES = select(*traces.c["id", "trace_id", "received", "settled", "has_lost_claims", "is_set_aside"])
_WITH_REDACTED = select(fact_chunks.c.trace).where(fact_chunks.c.received == _REDACTED)
_MARK_IN_SQLITE = f"UPDATE {traces.name} SET settled = ?, has_lost_claims = ?, is_set_aside = ? WHERE id = ?"
_LOCK_IN_POSTGRES = f"SELECT FROM {traces.name} WHERE id = ANY(%b::bigint[]) ORDER BY trace_id FOR NO KEY UPDATE"
_MARK_IN_POSTGRES = f"""
    UPDATE {traces.name} SET settled = done.version, has_lost_claims = done.lost, is_set_aside = done.aside
    FROM unnest(%b::bigint[], %b::int[], %b::int[], %b::bigint[]) AS done (version, lost, aside, key)
    WHERE id = done.key
"""

UNREADABLE = (zstandard.ZstdError, ValueError, TypeError, MemoryError, msgspec.DecodeError)

_DELETE_MESSAGE = messages.delete().where(messages.c.trace == bindparam("key"), messages.c.digest == bindparam("hash"))


class _Codecs(threading.local):
    def __init__(self) -> None:
        # Higher levels build a Huffman table for each chunk, which takes long and saves little.
        self.compress = zstandard.ZstdCompressor(level=-1, write_checksum=True).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


codecs = _Codecs()


class DamagedFacts(Exception):
    def __init__(self, trace: int, cause: object) -> None:
        super().__init__(f"its stored spans are damaged ({cause})")
        self.trace = trace


class StoredTrace(msgspec.Struct, gc=False, eq=False):
    """A row of `traces`, with its facts once `load_facts` has run."""

    key: int
    trace_id: bytes
    received: int
    settled: int
    has_lost_claims: int | None
    is_set_aside: int | None
    old: list[Fact] = []
    new: list[Fact] = []
    """The facts received since the trace was last settled. `old` has the earlier ones."""
    is_whole: bool = False
    """True if `old` was loaded too."""
    is_afresh: bool = False
    redacted: set[SpanKey] = set()
    pseudonyms: Pseudonyms | None = None
    """Set while some facts are redacted in memory with these pseudonyms, but not yet in the database."""

    def start_afresh(self) -> None:
        """Makes the next settling trust nothing that was derived from the facts."""
        self.settled, self.is_afresh = 0, True


def pack(facts: list[Fact]) -> bytes:
    """Encodes facts as a Zstandard frame. If that would save next to nothing, it is plain MessagePack and a CRC-32."""
    plain = msgspec.msgpack.encode(facts)
    return codecs.compress(plain) if len(plain) > _SHORT_BYTES else plain + crc32(plain).to_bytes(4, "little")


def unpack(body: bytes) -> list[Fact]:
    if body.startswith(_FRAME_HEADER):
        return _DECODER.decode(codecs.decompress(body))
    if crc32(body) != _CRC_OF_INTACT:
        raise ValueError("wrong checksum")
    return _DECODER.decode(body[:-4])


def _has_checksum(body: bytes) -> bool:
    return not body.startswith(_FRAME_HEADER) or zstandard.get_frame_parameters(body).has_checksum


def find_traces(connection: Connection, keys: Iterable[int]) -> list[StoredTrace]:
    return [StoredTrace(*row) for row in select_in(connection, _TRACES, traces.c.id, keys)]


def load_facts(connection: Connection, stored: list[StoredTrace], *, only_new: bool = False) -> None:
    """Loads each trace's facts up to its `received`. Chunks that were added since then wait for the next time."""
    by_key = {trace.key: trace for trace in stored}
    query = select(fact_chunks)
    if only_new and stored:
        if select_in(connection, _WITH_REDACTED, fact_chunks.c.trace, by_key):
            only_new = False  # the old spans decide which of the new ones must be redacted
        else:
            query = query.where(fact_chunks.c.received > min(trace.settled for trace in stored))
    for trace in stored:
        trace.old, trace.new, trace.is_whole = [], [], not only_new
    missing = {trace.key: trace.received - (trace.settled if only_new else 0) for trace in stored}
    redacted: dict[int, list[Fact]] = {}
    for key, received, body in select_in(connection, query, fact_chunks.c.trace, by_key):
        trace = by_key[key]
        if received > trace.received or (only_new and received <= trace.settled):
            continue
        try:
            facts = unpack(body)
        except UNREADABLE as error:
            raise DamagedFacts(key, error) from error
        if received == _REDACTED:
            redacted[key] = facts
        else:
            (trace.new if received > trace.settled else trace.old).extend(facts)
        # A chunk of the first release has no checksum, and may stand for spans that were removed.
        missing[key] -= len(facts) if facts and _has_checksum(body) else received
    for key, count in missing.items():
        if count > 0:
            raise DamagedFacts(key, f"{count} missing")
    for key, facts in redacted.items():
        _add_redacted(by_key[key], facts)


def load_readable(connection: Connection, stored: list[StoredTrace]) -> tuple[list[StoredTrace], list[StoredTrace]]:
    """Loads what it can, and returns the readable traces and the damaged ones."""
    with suppress(DamagedFacts):
        load_facts(connection, stored)
        return stored, []
    readable, damaged = [], []
    for trace in stored:
        try:
            load_facts(connection, [trace])
            readable.append(trace)
        except DamagedFacts:
            damaged.append(trace)
    return readable, damaged


def _add_redacted(trace: StoredTrace, redacted: list[Fact]) -> None:
    stored, arrived = redacted + trace.old + trace.new, {fact.span_id for fact in trace.new}
    facts, trace.redacted = stored, set(map(span_key, redacted))
    if len(stored) > len(redacted):
        facts, trace.redacted = redact_late_spans(redacted, stored[len(redacted) :], pseudonyms := Pseudonyms())
        trace.pseudonyms = pseudonyms if facts != stored or len(trace.redacted) > len(redacted) else None
    trace.old, trace.new = [], []
    for fact in facts:
        (trace.new if fact.span_id in arrived or not trace.settled else trace.old).append(fact)


def mark_settled(
    connection: Connection,
    done: list[StoredTrace],
    *,
    with_lost_claims: Container[int] = (),
    is_set_aside: bool = False,
) -> None:
    """Marks the loaded versions as settled, so a trace that has received more stays dirty. Locks in intake's order."""
    rows = [(trace.received, int(trace.key in with_lost_claims), int(is_set_aside), trace.key) for trace in done]
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(_MARK_IN_SQLITE, rows)
    else:
        columns = tuple(map(list, zip(*rows, strict=True)))
        connection.exec_driver_sql(_LOCK_IN_POSTGRES, columns[-1:])
        connection.exec_driver_sql(_MARK_IN_POSTGRES, columns)
    store_redacted(connection, done)


def replace_facts(connection: Connection, changed: list[StoredTrace]) -> None:
    """Stores the facts that the traces now hold. An empty chunk stands for removed ones, or they would seem lost."""
    if not changed:
        return
    stale = (fact_chunks.c.trace == bindparam("key"), fact_chunks.c.received <= bindparam("version"))
    connection.execute(
        fact_chunks.delete().where(*stale), [{"key": trace.key, "version": trace.received} for trace in changed]
    )
    rows = []
    for trace in changed:
        facts = trace.old + trace.new
        chunks: dict[int, list[Fact]] = {trace.received - len(facts): []}
        for fact in facts:
            chunks.setdefault(_REDACTED if span_key(fact) in trace.redacted else trace.received, []).append(fact)
        rows += [ChunkRow(trace=trace.key, received=version, body=pack(some)) for version, some in chunks.items()]
    insert_rows(connection, fact_chunks, rows)


def store_redacted(connection: Connection, stored: list[StoredTrace]) -> None:
    """Stores the facts that were redacted in memory, and deletes text that is now unused. The caller locks the rows."""
    if not (changed := [trace for trace in stored if trace.pseudonyms]):
        return
    replace_facts(connection, changed)
    facts = {trace.key: trace.old + trace.new for trace in changed}
    versions = {trace.key: trace.received for trace in changed}
    for key, received, body in select_in(connection, select(fact_chunks), fact_chunks.c.trace, facts):
        if received > versions[key]:  # this chunk came after the trace was loaded, and may be another task's
            with suppress(*UNREADABLE):
                facts[key] += unpack(body)
    keep_only_messages(connection, facts, {trace.key: trace.pseudonyms for trace in changed if trace.pseudonyms})
    forget_lost_filing(connection, facts)
    for trace in changed:
        trace.pseudonyms = None


def fill_in_sizes(connection: Connection, facts: Mapping[int, list[Fact]]) -> None:
    """Copies messages' sizes into the facts before the text goes. Earlier releases noted only tool results' sizes."""
    refs = [(key, ref) for key, some in facts.items() for fact in some for ref in messages_of(fact) if not ref.chars]
    query = select(messages.c.trace, messages.c.digest, func.length(messages.c.content))
    found = select_in(connection, query, messages.c.trace, {key for key, _ in refs})
    sizes = {(key, digest): chars for key, digest, chars in found}
    for key, ref in refs:
        ref.chars = sizes.get((key, ref.digest), ref.chars)


def keep_only_messages(
    connection: Connection, facts: Mapping[int, list[Fact]], pseudonyms: Mapping[int, Pseudonyms] | None = None
) -> None:
    """Deletes the messages that each trace's facts do not refer to. A redacted one keeps the names of its tools."""
    needed = {(key, ref.digest) for key, some in facts.items() for fact in some for ref in messages_of(fact)}
    with_tool_calls = select(*messages.c["trace", "digest", "tool_calls"]).where(messages.c.tool_calls.is_not(None))
    redacted = [
        MessageRow(trace=key, digest=hidden, tool_calls=_without_arguments(tool_calls))
        for key, digest, tool_calls in (
            select_in(connection, with_tool_calls, messages.c.trace, pseudonyms) if pseudonyms else ()
        )
        if pseudonyms and (hidden := pseudonyms[key].numbers.get(digest)) and (key, hidden) in needed
    ]
    delete_messages(connection, facts.keys(), keep={(key, digest) for key, digest in needed if digest})
    insert_rows(connection, messages, redacted, if_new=True)


def delete_messages(connection: Connection, keys: Collection[int], *, keep: set[tuple[int, int]]) -> None:
    """Deletes the messages of these traces, except the pairs of trace and digest in `keep`."""
    stored = select_in(connection, select(messages.c.trace, messages.c.digest), messages.c.trace, keys)
    shared = {key for key, digest in stored if (key, digest) in keep}
    delete_in(connection, messages.c.trace, sorted({key for key, _ in stored} - shared))
    if single := [
        {"key": key, "hash": digest} for key, digest in stored if key in shared and (key, digest) not in keep
    ]:
        connection.execute(_DELETE_MESSAGE, single)


def _without_arguments(tool_calls: str) -> str:
    # A database of a narrow encoding holds escapes that are no JSON.
    calls = json.loads(re.sub(r"\\(.)", lambda found: found[0] if found[1] in '"\\/bfnrtu' else "?", tool_calls))
    return json.dumps([{"id": call.get("id"), "name": call.get("name"), "arguments": None} for call in calls])


def filing_of(facts: list[Fact]) -> tuple[str | None, str | None]:
    """Returns the last run and the last session that the facts name. One trace can hold several of each."""
    run_id = session_id = None
    for fact in facts:
        run_id = fact.origin.filed_run_id or (fact.labels and fact.labels.run_id) or run_id or fact.origin.run_id
        session_id = fact.session_id or session_id
    return run_id, session_id


def runs_named_by(facts: list[Fact]) -> set[str]:
    runs = {fact.labels.run_id for fact in facts if fact.labels}
    runs |= {one for fact in facts for one in (fact.origin.run_id, fact.origin.filed_run_id)}
    return {one for one in runs if one}


def forget_lost_filing(connection: Connection, facts: Mapping[int, list[Fact]]) -> None:
    """Replaces a noted run or session that the trace's facts no longer name with their pseudonym, or with NULL."""
    changes = []
    for key, *noted in select_in(connection, select(*traces.c["id", "run_id", "session_id"]), traces.c.id, facts):
        named = (runs_named_by(facts[key]), {fact.session_id for fact in facts[key] if fact.session_id})
        kept = [
            one if one is None or one in names else next(filter(is_pseudonym, names), None)
            for one, names in zip(noted, named, strict=True)
        ]
        if kept != noted:
            changes.append({"key": key, "run_id": kept[0], "session_id": kept[1]})
    if changes:
        connection.execute(traces.update().where(traces.c.id == bindparam("key")), changes)
