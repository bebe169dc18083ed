"""Freeze a release: `uv run python -m tests.releases.freeze COMMIT`. It needs git, uv and PostgreSQL's programs.

That commit's own code writes a ledger of each kind, answers every question about it and lists the public surface
that its user docs show.
"""

import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.releases import sample
from tests.releases.answers import connect
from tests.support.postgres import Postgres

RELEASES = Path(__file__).parent
PROJECT = RELEASES.parents[1]


def freeze(commit):
    commit = _output("git", "rev-parse", "--short=7", f"{commit}^{{commit}}", cwd=PROJECT).decode().strip()
    if (target := RELEASES / commit).exists():
        sys.exit(f"{target} exists, and a frozen release never changes.")
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        files = dict(_files_of(commit, Path(folder), postgres))
    target.mkdir()
    for name, content in files.items():
        (target / name).write_bytes(gzip.compress(content, mtime=0) if name.endswith(".gz") else content)
    print(f"Froze {commit} in {target}.")


def install(commit, folder):
    """Returns a Python that has that commit's spanledger."""
    _output("git", "clone", "--quiet", PROJECT, folder)
    _output("git", "checkout", "--quiet", commit, cwd=folder)
    _output("uv", "sync", "--quiet", cwd=folder)
    return folder / ".venv/bin/python"


def _files_of(commit, folder, postgres):
    python, spans, prices = install(commit, folder / "release"), folder / "spans.jsonl", folder / "prices.toml"
    spans.write_text("".join(f"{json.dumps(request)}\n" for request in sample.requests()))
    prices.write_text(sample.PRICE_FILE)

    def released(*arguments):
        """The release's package, with today's scripts."""
        return _output(python, "-m", *arguments, cwd=PROJECT)

    yield "surface.txt", released("tests.releases.surface", folder / "release")
    sqlite, url = folder / "ledger.db", postgres.new_database()
    for kind, database in (("sqlite", sqlite), ("postgresql", url)):
        released("spanledger.cli", "prices", "set", *sample.EARLIER_PRICE, "--db", database)
        released("spanledger.cli", "import", spans, "--prices", prices, "--db", database)
        _damage(database)
        released("spanledger.cli", "rebuild", "--db", database)
        yield f"{kind}-answers.json.gz", released("tests.releases.answers", database)
    yield "sqlite.gz", sqlite.read_bytes()
    # Without psql's own commands, so that any client can run it.
    yield "postgresql.sql.gz", re.sub(rb"(?m)^\\(un)?restrict .*$", b"", postgres.dump(url))


def _damage(database):
    """So that the ledger holds a trace that is set aside."""
    with closing(connect(str(database))) as connection:
        connection.execute(
            "UPDATE spanledger_fact_chunks SET body = substr(body, 1, 9)"
            f" WHERE trace IN (SELECT trace FROM spanledger_tasks WHERE run_id = '{sample.DAMAGED_RUN}')"
        )
        connection.commit()


def _output(*command, **options):
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SPANLEDGER_", "VIRTUAL_", "UV_PROJECT", "UV_NO_SYNC"))
    }
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment, **options).stdout


if __name__ == "__main__":
    freeze(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
