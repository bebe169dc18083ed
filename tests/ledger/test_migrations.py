import subprocess
import sys

from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, select

from spanledger.ledger import Ledger
from spanledger.ledger.store.db import migrate, schema
from spanledger.ledger.store.db.database import Database
from tests.support.spans import chat, task, tool


def test_the_migrations_give_the_schema(store):
    with store.database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION


def test_a_ledger_from_before_conversations_opens_whole_in_several_processes_at_once(send, store, new_database):
    old = Database(new_database())
    migrate.upgrade(old, "0001")
    turn = task(session="s")
    send(turn, chat(turn), tool(turn))
    store.catch_up()
    with store.database.reading() as source, old.writing() as target:
        tables = MetaData()
        tables.reflect(target)
        for name in ("traces", "fact_chunks", "tasks", "calls", "steps", "subtotals", "runs"):
            then, now = (each.tables[f"spanledger_{name}"] for each in (tables, schema.metadata))
            for row in source.execute(select(now)).mappings():
                gone = {column.name: "r" if column.name == "run_id" else 0 for column in then.c}
                target.execute(then.insert(), {name: row.get(name, value) for name, value in gone.items()})
    old.close()

    location = old.url.render_as_string(hide_password=False)
    script = "import sys, alembic.command; from spanledger.ledger import Ledger; input()\n"
    script += "print(Ledger(sys.argv[1]).run_summary('r').total_tokens)"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    openers = [subprocess.Popen([sys.executable, "-c", script, location], **options) for _ in range(3)]
    for opener in openers:
        print(file=opener.stdin, flush=True)
    assert [opener.communicate(timeout=120)[0] for opener in openers] == ["110\n"] * 3
    with Ledger(location) as ledger:
        usage = ledger.session_usage("s")
    assert [(call.agent, call.call_kind) for call in usage.calls] == [
        ("chat_agent", "chat_completion"),
        ("chat_agent", "tool_execution"),
    ]
    assert (usage.session.total_tokens, usage.session.fallback_count, usage.session.complete) == (110, 0, True)
