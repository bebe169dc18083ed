"""LangChain hands a run's metadata down to every call in it, where one metric key would make clones of real calls."""

from collections import Counter
from typing import Any
from uuid import UUID

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.values import dig


class MetricKeys:
    def __init__(self) -> None:
        self._by_run: dict[UUID | None, tuple[Any, Counter[bool]]] = {}
        """The key, and the calls so far under the run that declared it."""

    def start(self, run_id: UUID, parent_run_id: UUID | None, metadata: Any) -> None:
        if (key := dig(metadata, names.METRIC_KEY)) is not None:
            above = self._by_run.get(parent_run_id)
            self._by_run[run_id] = above if above and above[0] == key else (key, Counter())

    def next_for(self, run_id: UUID, *, is_model: bool) -> Any:
        """The key itself, then `key#2` and so on, so that a replay of the run repeats the same keys."""
        if run_id not in self._by_run:
            return None
        key, calls = self._by_run[run_id]
        calls[is_model] += 1
        return key if calls[is_model] == 1 else f"{key}#{calls[is_model]}"

    def end(self, run_id: UUID) -> None:
        self._by_run.pop(run_id, None)
