"""Microsoft Agent Framework, for Python."""

from spanledger.ledger.dialects import gemini
from spanledger.ledger.dialects.convention import Reader
from spanledger.ledger.facts import ModelCallFact
from spanledger.ledger.spans import SpanData


class AgentFramework(Reader):
    """It reports the cache and the reasoning only under the latest conventions, so their absence proves nothing."""

    def add_thoughts(self, span: SpanData, call: ModelCallFact) -> None:
        if call.provider == "gcp.gemini":
            gemini.add_thoughts(call, reports_thoughts=call.usage.cache_read is not None)
