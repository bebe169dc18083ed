"""The copy's tables.

A task is one row, with its subtotals in arrays, and each number in a block that no task has is a tombstone. Writing a
block therefore replaces all that it held, without reading it first, so repeats and writers side by side do no harm.
"""

from spanledger.ledger.figures import FIGURES, UNKNOWN_UNLESS_REPORTED
from spanledger.ledger.store.queries.questions import KIND, OF_CALL, OF_TASK
from spanledger.ledger.text import hex_digest

TASKS, SHIPMENTS = "spanledger_tasks", "spanledger_shipments"

# By month, a task would change its partition when an earlier span arrives, and leave its old row behind.
_TASKS_PER_PARTITION = 2**22
_NAME = "LowCardinality(String)"
_FLAGS = f"Map({_NAME}, Int64)"

OF_SUBTOTALS = {
    "started_ns": "Int64",
    **dict.fromkeys((KIND, *OF_CALL), _NAME),
    "user": "String",
    **{name: "Nullable(Int64)" if name in UNKNOWN_UNLESS_REPORTED else "Int64" for name in FIGURES},
    "tags": f"Map({_NAME}, String)",
    "flags": _FLAGS,
}
COLUMNS = {
    "task": "UInt64 CODEC(Delta, LZ4)",
    "version": "UInt64",
    "is_deleted": "UInt8",
    **{name: _NAME if name == "status" else "String" for name in OF_TASK},
    "flags": _FLAGS,
    **{f"spend.{name}": f"Array({kind})" for name, kind in OF_SUBTOTALS.items()},
}
"""An empty text stands for none."""

TASKS_DEFINITION = f"""({", ".join(f"`{name}` {kind}" for name, kind in COLUMNS.items())})
    ENGINE = ReplacingMergeTree(version, is_deleted)
    PARTITION BY intDiv(task, {_TASKS_PER_PARTITION}) ORDER BY task
    SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_age_to_force_merge_seconds = 86400"""

SHIPMENT_COLUMNS = ("copy_id", "version", "whole_at_ns")
SHIPMENTS_DEFINITION = """(
        copy_id String, version SimpleAggregateFunction(max, UInt64), whole_at_ns SimpleAggregateFunction(max, Int64)
    ) ENGINE = AggregatingMergeTree ORDER BY copy_id"""

FORMAT = hex_digest(repr(COLUMNS))[:12]
"""Changes with the columns, so that a release does not use a copy that lacks one of its figures."""
