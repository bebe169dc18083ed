"""Rows and facts come back as they were stored, and damage is noticed."""

import pytest
from sqlalchemy import select

from spanledger.ledger.facts import Fact, Origin
from spanledger.ledger.store.db.schema import fact_chunks, messages
from spanledger.ledger.store.db.statements import insert_rows, row_type, select_in, upsert_rows
from spanledger.ledger.store.facts.stored_traces import UNREADABLE, pack, unpack


@pytest.mark.parametrize("count", [0, 1, 20])
def test_a_damaged_chunk_never_gives_other_facts(count):
    facts = [Fact(b"t" * 16, bytes([n]) * 8, b"", 1000 + n, 2000, Origin("app", 7, "shop")) for n in range(count)]
    body = pack(facts)
    assert unpack(body) == facts
    flipped = [body[:at] + bytes([body[at] ^ 1 << bit]) + body[at + 1 :] for at in range(len(body)) for bit in range(8)]
    for damaged in (*flipped, *(body[:at] for at in range(len(body)))):
        try:
            found = unpack(damaged)
        except UNREADABLE:
            continue
        assert found == facts  # Zstandard ignores a few bits of its frame.


@pytest.mark.parametrize("count", [1, 7, 8, 64, 139])
def test_any_number_of_rows_keeps_its_values_and_its_nulls(store, count):
    given = [(n * 3, n, ["", None, "text"][n % 3], None) for n in range(count)]
    with store.database.writing() as connection:
        insert_rows(connection, messages, [row_type(messages)(trace=t, digest=d, content=c) for t, d, c, _ in given])
        keys = [*range(3 * count, -1, -3), 0]  # in no order, with a repeat and one that is not stored
        assert sorted(map(tuple, select_in(connection, select(messages), messages.c.trace, keys))) == given


def test_an_upsert_returns_every_row_with_what_was_known(store):
    def rows(keys, body):
        return [row_type(fact_chunks)(trace=key, received=1, body=body) for key in keys]

    keeping = "ON CONFLICT (trace, received) DO UPDATE SET body = known.body RETURNING trace, body"
    with store.database.writing() as connection:
        insert_rows(connection, fact_chunks, rows(range(50), b"\0old"))
        found = upsert_rows(connection, fact_chunks, rows(range(75), b""), keeping)
    assert sorted(found) == [(key, b"\0old" if key < 50 else b"") for key in range(75)]
