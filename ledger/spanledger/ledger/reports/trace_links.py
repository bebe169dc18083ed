"""Addresses of traces in Jaeger, or in Grafana for Tempo."""

import json
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from spanledger.ledger.errors import BadInput

_MARGIN_MS = 3_600_000


@dataclass(frozen=True)
class TraceViewer:
    address: str
    tempo_datasource: str | None = None
    """The uid of Grafana's Tempo data source. Without it the viewer is Jaeger."""

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.address)
            if parts.scheme in ("http", "https") and parts.netloc:
                return
        except ValueError:
            pass
        raise BadInput(f"The trace viewer must be an address such as http://localhost:16686, not {self.address!r}.")

    def url(self, trace_id: str, started_ns: int, ended_ns: int | None) -> str:
        base, uid = self.address.rstrip("/"), self.tempo_datasource
        if not uid:
            return f"{base}/trace/{trace_id}"
        query = {"refId": "A", "datasource": {"type": "tempo", "uid": uid}, "queryType": "traceql", "query": trace_id}
        window = {
            "from": str(started_ns // 10**6 - _MARGIN_MS),
            "to": str((ended_ns or started_ns) // 10**6 + _MARGIN_MS),
        }
        panes = json.dumps({"a": {"datasource": uid, "queries": [query], "range": window}}, separators=(",", ":"))
        return f"{base}/explore?schemaVersion=1&orgId=1&panes={quote(panes, safe='')}"
