"""Rounds as a feed of changes, which any process can follow. A change joins the feed when the sums are refreshed."""

from typing import Any

from msgspec.structs import asdict, replace
from sqlalchemy import Connection, bindparam, select

from spanledger.ledger.accounting.tasks.task import SettledTask
from spanledger.ledger.store.db.bulk import insert_rows, row_type, select_in
from spanledger.ledger.store.db.schema import NOT_IN_FEED, rounds
from spanledger.ledger.text import hex_digest

_Key = tuple[str, str]  # session id and round id
_RoundRow = row_type(rounds)
_DELETE = rounds.delete().where(rounds.c.session_id == bindparam("session"), rounds.c.round_id == bindparam("round"))


def update_rounds(
    connection: Connection, traces: dict[bytes, int], tasks: list[SettledTask], in_part: dict[int, set[str]]
) -> None:
    """A round keeps its id while any of its spans stays, so a correction replaces what a listener has."""
    stored = select_in(connection, select(rounds), rounds.c.trace, set(traces.values()) - in_part.keys())
    stored += _not_final(connection, tasks, in_part)
    before: dict[_Key, Any] = {(row.session_id, row.round_id): _RoundRow(**row._asdict()) for row in stored}
    for row in before.values():
        row.seq = NOT_IN_FEED  # so that equal rounds compare equal
    live_last = sorted(stored, key=lambda row: not row.retracted)
    ids = {(row.session_id, span): row.round_id for row in live_last for span in row.span_ids.split()}

    after: dict[_Key, Any] = {}
    for task in tasks:
        session = task.session_id or ""
        for index, one in enumerate(task.rounds, task.tally.first_round + 1):
            known = [ids[session, span] for span in one.span_ids if (session, span) in ids]
            candidates = (*known, hex_digest(one.span_ids[0]), hex_digest(f"{one.span_ids[0]} split"))
            round_id = next(candidate for candidate in candidates if (session, candidate) not in after)
            after[session, round_id] = _RoundRow(
                session_id=session,
                round_id=round_id,
                seq=NOT_IN_FEED,
                trace=traces[task.trace_id],
                task_id=task.task_id,
                round_index=index,
                retracted=0,
                **{**asdict(one), "span_ids": " ".join(one.span_ids), "had_event": int(bool(one.had_event))},
            )
    retracted = {key: replace(row, retracted=1) for key, row in before.items() if key not in after}
    changes = {key: row for key, row in (retracted | after).items() if before.get(key) != row}
    # A growing trace may have retracted a round of this id long ago.
    if replaced := [key for key, row in changes.items() if key in before or row.trace in in_part]:
        connection.execute(_DELETE, [{"session": session, "round": round_id} for session, round_id in replaced])
    insert_rows(connection, rounds, list(changes.values()))


def _not_final(connection: Connection, tasks: list[SettledTask], in_part: dict[int, set[str]]) -> list[Any]:
    final_rounds = {task.task_id: task.tally.first_round for task in tasks if task.tally.first_round}
    found = []
    for trace, task_ids in in_part.items():
        of_trace = select(rounds).where(rounds.c.trace == trace)
        found += select_in(connection, of_trace, rounds.c.task_id, task_ids - final_rounds.keys())
        for task_id in task_ids & final_rounds.keys():
            later = of_trace.where(rounds.c.task_id == task_id, rounds.c.round_index > final_rounds[task_id])
            found += connection.execute(later).all()
    return found
