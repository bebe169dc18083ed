"""Looking for marks in all that a ledger has on disk, and its figures without its names."""

import json
import re
import subprocess
from contextlib import suppress

import zstandard
from sqlalchemy import select

from spanledger.ledger.store.db import schema

_FRAME = re.compile(re.escape(zstandard.FRAME_HEADER))


def stored_bytes(store):
    """Every table's values with the facts decompressed, and for SQLite its files with every frame in them."""
    with store.database.reading() as connection:
        rows = [row for table in schema.metadata.tables.values() for row in connection.execute(select(table))]
    parts = [one if isinstance(one, bytes) else str(one).encode() for row in rows for one in row]
    if path := store.database.path:
        parts.append(files_in(path.parent))
    return b"\n".join([*parts, *(frame for part in parts for frame in _frames_in(part))])


def files_in(folder):
    """Through `cat`, because closing an SQLite file would drop the locks that this process holds on it."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return subprocess.run(["cat", *files], capture_output=True, check=False).stdout if files else b""


def _frames_in(data):
    for found in _FRAME.finditer(data):
        with suppress(zstandard.ZstdError):
            yield zstandard.ZstdDecompressor().decompressobj().decompress(data[found.start() : found.start() + 2**20])


def marks_in(store, mark):
    """The words that hold the mark, which is a pattern, so that a failing test shows where it was."""
    return set(re.findall(rb"[\w-]*" + mark.encode() + rb"[\w-]*", stored_bytes(store)))


_NAMES = {"task_id", "run_id", "session_id", "user", "subject_path", "subject_id", "tags", "metric_key"}
_NAMES |= {"content", "content_preview", "arguments", "error_message", "skip_reason", "event_id", "message"}


def without_names(value):
    if isinstance(value, dict):
        return {key: without_names(one) for key, one in value.items() if key not in _NAMES}
    return [without_names(one) for one in value] if isinstance(value, list) else value


def figures(ledger):
    """All that the ledger says, but for text and names, in an order that does not depend on them."""
    sessions = [ledger.session_usage(one.session_id).model_dump(mode="json") for one in ledger.sessions().items]
    for session in sessions:  # the order of turns that begin together goes by their ids
        session.update({part: _in_order(session[part]) for part in ("turns", "calls")})
    return {
        "tasks": _in_order(ledger.export("tasks", steps=True)),
        "calls": _in_order(ledger.export("calls")),
        "runs": _in_order(one.model_dump(mode="json") for one in ledger.runs().items),
        "sessions": _in_order(sessions),
        "total": ledger.usage("day").total.model_dump(mode="json"),
    }


def _in_order(records):
    return sorted(map(without_names, records), key=json.dumps)
