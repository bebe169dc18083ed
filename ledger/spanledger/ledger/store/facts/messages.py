"""Removing the message text that no span needs any more."""

import json
import re
from collections.abc import Collection, Mapping

from sqlalchemy import Connection, bindparam, func, select

from spanledger.ledger.accounting.redaction import Pseudonyms, messages_of
from spanledger.ledger.facts import Fact
from spanledger.ledger.store.db.bulk import delete_in, insert_rows, row_type, select_in
from spanledger.ledger.store.db.schema import messages

_Row = row_type(messages)
_DELETE_ONE = messages.delete().where(messages.c.trace == bindparam("key"), messages.c.digest == bindparam("hash"))


def fill_in_sizes(connection: Connection, facts: Mapping[int, list[Fact]]) -> None:
    """Earlier releases noted only a tool result's size, so that of any other message would go with its text."""
    refs = [(key, ref) for key, some in facts.items() for fact in some for ref in messages_of(fact) if not ref.chars]
    query = select(messages.c.trace, messages.c.digest, func.length(messages.c.content))
    found = select_in(connection, query, messages.c.trace, {key for key, _ in refs})
    sizes = {(key, digest): chars for key, digest, chars in found}
    for key, ref in refs:
        ref.chars = sizes.get((key, ref.digest), ref.chars)


def keep_only_messages(
    connection: Connection, facts: Mapping[int, list[Fact]], pseudonyms: Mapping[int, Pseudonyms] | None = None
) -> None:
    """Those of these facts, by trace. A message that was redacted keeps the names of the tools that it asked for."""
    needed = {(key, ref.digest) for key, some in facts.items() for fact in some for ref in messages_of(fact)}
    asking = select(*messages.c["trace", "digest", "tool_calls"]).where(messages.c.tool_calls.is_not(None))
    redacted = [
        _Row(trace=key, digest=hidden, tool_calls=_without_arguments(tool_calls))
        for key, digest, tool_calls in (
            select_in(connection, asking, messages.c.trace, pseudonyms) if pseudonyms else ()
        )
        if pseudonyms and (hidden := pseudonyms[key].numbers.get(digest)) and (key, hidden) in needed
    ]
    delete_messages(connection, facts.keys(), keep={(key, digest) for key, digest in needed if digest})
    insert_rows(connection, messages, redacted, if_new=True)


def delete_messages(connection: Connection, keys: Collection[int], *, keep: set[tuple[int, int]]) -> None:
    """Those of these traces. `keep` has traces and digests."""
    stored = select_in(connection, select(messages.c.trace, messages.c.digest), messages.c.trace, keys)
    shared = {key for key, digest in stored if (key, digest) in keep}
    delete_in(connection, messages.c.trace, sorted({key for key, _ in stored} - shared))
    if single := [
        {"key": key, "hash": digest} for key, digest in stored if key in shared and (key, digest) not in keep
    ]:
        connection.execute(_DELETE_ONE, single)


def _without_arguments(tool_calls: str) -> str:
    # A database of a narrow encoding holds escapes that are no JSON.
    calls = json.loads(re.sub(r"\\(.)", lambda found: found[0] if found[1] in '"\\/bfnrtu' else "?", tool_calls))
    return json.dumps([{"id": call.get("id"), "name": call.get("name"), "arguments": None} for call in calls])
