"""All tasks or calls, a portion at a time, so that memory stays flat."""

from collections.abc import Iterator
from typing import Any

from spanledger.ledger.models import UsageRow
from spanledger.ledger.reports.calls import call_of
from spanledger.ledger.reports.tasks import row_of
from spanledger.ledger.reports.trace_links import TraceViewer
from spanledger.ledger.store import Question, Snapshot

Record = dict[str, Any]


def export_tasks(
    snapshot: Snapshot, question: Question, viewer: TraceViewer | None, *, steps: bool
) -> Iterator[Record]:
    for keys in snapshot.tasks.keys_matching(question):
        for task in snapshot.tasks.with_keys(keys, with_steps=steps):
            yield UsageRow.model_validate(row_of(task, viewer)).model_dump(mode="json")


def export_calls(snapshot: Snapshot, question: Question) -> Iterator[Record]:
    for call in snapshot.calls.matching(question):
        yield {"run_id": call.run_id, "session_id": call.session_id, **call_of(call).model_dump(mode="json")}
