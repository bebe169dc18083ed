"""Spring AI."""

from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.values import NumberReader
from spanledger.ledger.facts import ModelCallFact, Role
from spanledger.ledger.spans import SpanData

KIND = "spring.ai.kind"


class SpringAi(Reader):
    scope = "org.springframework.boot"
    session_names = (*Reader.session_names, "spring.ai.chat.client.conversation.id")
    tool_names = ("spring.ai.tool.definition.name", *Reader.tool_names)
    kind_name = KIND

    def role(self, span: SpanData) -> Role:
        kind = span.attributes.get(KIND)
        return "tool" if kind == "tool_call" else "agent" if kind == "chat_client" else super().role(span)

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        # Spring AI 1, on Spring Boot 3, runs the tool loop inside the model and reports the usage so far.
        call.running_total = not call.embedding and (span.origin.scope_version or "3").startswith("3")
