"""Everything that a ledger answers, by question. It uses public names only, so that it runs on any release."""

import json
import sqlite3
import sys
from contextlib import closing

import psycopg

from spanledger.ledger import Ledger

GROUPINGS = ("day", "model", "provider", "agent", "service", "run", "tag:team", "tag:customer")
GROUPINGS += ("hour", "month", "model_family", "environment", "node", "user", "session", "status", "day,model")
VIEWS = {"usage_rows": "task_id", "usage_calls": "task_id, call_index"}


def answers_of(database):
    with Ledger(database, trace_viewer="http://localhost:16686") as ledger:
        found = {question: answer.model_dump(mode="json") for question, answer in _reports(ledger)}
        found["export tasks"] = sorted(ledger.export("tasks", steps=True), key=lambda row: row["task_id"])
        found["export calls"] = sorted(ledger.export("calls"), key=lambda row: (row["task_id"], row["call_index"]))
    for view, order in VIEWS.items():
        found[f"view {view}"] = _rows(database, f"SELECT * FROM {view} ORDER BY {order}")
    return json.loads(json.dumps(found, default=str))


def _reports(ledger):
    yield "runs", ledger.runs()
    yield "sessions", ledger.sessions()
    yield "failures", ledger.failures()
    yield "compare runs", ledger.compare("nightly-1", "nightly-2", max_increase="10%")
    yield "compare sessions", ledger.compare("chat-1", "chat/2 é")
    yield "usage of one day", ledger.usage("model", since="2026-12-26", until="2026-12-27")
    yield "usage of one environment", ledger.usage("service", where="environment=live")
    yield "tasks of one user", ledger.tasks(where="user=ada")
    yield "dimensions", ledger.dimensions()
    for grouping in GROUPINGS:
        yield f"usage by {grouping}", ledger.usage(grouping.split(","))
    for session in ledger.sessions().items:
        yield f"session {session.session_id}", ledger.session_usage(session.session_id)
    for run in ledger.runs().items:
        yield f"summary {run.run_id}", ledger.run_summary(run.run_id)
        yield f"tools {run.run_id}", ledger.tools(run.run_id)
        yield f"rows {run.run_id}", (rows := ledger.run_usage(run.run_id))
        for row in rows.items:
            yield f"task {row.task_id}", ledger.task(row.task_id)


def connect(database):
    is_url = database.startswith("postgresql://")
    return psycopg.connect(database, options="-c timezone=UTC") if is_url else sqlite3.connect(database)


def _rows(database, query):
    with closing(connect(database)) as db:
        cursor = db.execute(query)
        return [dict(zip((column[0] for column in cursor.description), row, strict=True)) for row in cursor]


if __name__ == "__main__":
    print(json.dumps(answers_of(sys.argv[1]), indent=1))
