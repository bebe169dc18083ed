"""Why a ledger that has received spans is still empty."""

from collections import Counter
from collections.abc import Iterable

from spanledger.ledger.store import Snapshot

CHUNKS_SAMPLED = 50
MOST_NAMED = 5


def arrivals_hint(snapshot: Snapshot) -> str | None:
    """For a ledger with no runs. None if nothing has arrived."""
    if not (count := snapshot.findings.span_count()):
        return None
    origins = snapshot.findings.latest_origins(CHUNKS_SAMPLED)
    services, scopes = _commonest(one.service for one in origins), _commonest(one.scope for one in origins)
    return (
        f"{count:,} {'span has' if count == 1 else 'spans have'} arrived, but no GenAI span: no model call, tool call"
        f" or task. The latest are from the services: {services}; and the instrumentation scopes: {scopes}."
        " So the connection works. Now instrument the model client, with `instrument()` or a GenAI instrumentation"
        " that sets `gen_ai.operation.name`, and check that no sampler or filter drops its spans."
    )


def _commonest(names: Iterable[str | None]) -> str:
    return ", ".join(repr(name) for name, _ in Counter(filter(None, names)).most_common(MOST_NAMED)) or "unnamed"
