"""Where a trace's spans say that they belong. It is noted on arrival, for a trace that never gives a row."""

from collections.abc import Mapping

from sqlalchemy import Connection, bindparam, select

from spanledger.ledger.accounting.redaction import is_pseudonym
from spanledger.ledger.facts import Fact
from spanledger.ledger.store.db.schema import traces
from spanledger.ledger.store.db.statements import select_in


def filing_of(facts: list[Fact]) -> tuple[str | None, str | None]:
    """A run and a session. One trace can hold several of each, and these are the last that it names."""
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
    """A noted run or session that the trace's facts no longer name gives way to their pseudonym."""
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
