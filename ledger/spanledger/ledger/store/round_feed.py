"""Rounds as a feed of changes, which any process can follow."""

from typing import Any

from msgspec.structs import astuple
from sqlalchemy import Connection, bindparam, select

from spanledger.ledger.accounting.tasks import Task
from spanledger.ledger.store.bulk import insert_rows, select_in
from spanledger.ledger.store.schema import rounds
from spanledger.ledger.store.settings import LAST_ROUND_SEQ, get_setting, put_setting
from spanledger.ledger.text import hex_digest

_Key = tuple[str, str]  # session id and round id
_DELETE = rounds.delete().where(rounds.c.session_id == bindparam("session"), rounds.c.round_id == bindparam("round"))


def update_rounds(
    connection: Connection, traces: dict[bytes, int], tasks: list[Task], in_part: dict[int, set[str]]
) -> None:
    """A round keeps its id while any of its spans stays, so a correction replaces what a listener has."""
    stored = select_in(connection, select(rounds), rounds.c.trace, traces.values())
    before: dict[_Key, tuple[Any, ...]] = {(row.session_id, row.round_id): tuple(row[3:]) for row in stored}
    live_last = sorted(stored, key=lambda row: not row.retracted)
    ids = {(row.session_id, span): row.round_id for row in live_last for span in row.span_ids.split()}

    standing = [row for row in stored if row.trace in in_part and row.task_id not in in_part[row.trace]]
    after = {(row.session_id, row.round_id): tuple(row[3:]) for row in standing if not row.retracted}
    for task in tasks:
        session = task.session_id or ""
        for index, one in enumerate(task.rounds, 1):
            known = [ids[session, span] for span in one.span_ids if (session, span) in ids]
            candidates = (*known, hex_digest(one.span_ids[0]), hex_digest(f"{one.span_ids[0]} split"))
            round_id = next(candidate for candidate in candidates if (session, candidate) not in after)
            place = (traces[task.trace_id], task.task_id, " ".join(one.span_ids), one.started_ns, index)
            after[session, round_id] = (*place, *astuple(one)[2:-1], int(bool(one.had_event)), 0)
    retracted = {key: (*row[:-1], 1) for key, row in before.items() if key not in after}
    changes = [(key, row) for key, row in (retracted | after).items() if before.get(key) != row]
    if not changes:
        return
    if stale := [{"session": key[0], "round": key[1]} for key, _ in changes if key in before]:
        connection.execute(_DELETE, stale)
    last_seq = int(get_setting(connection, LAST_ROUND_SEQ) or 0)
    insert_rows(connection, rounds, [(*key, seq, *row) for seq, (key, row) in enumerate(changes, last_seq + 1)])
    put_setting(connection, LAST_ROUND_SEQ, last_seq + len(changes))
