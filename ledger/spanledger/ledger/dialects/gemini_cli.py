"""Gemini CLI, which has operations of its own and writes messages in Gemini's form."""

from spanledger.ledger.dialects import gemini
from spanledger.ledger.dialects.convention import OPERATION, Reader
from spanledger.ledger.dialects.values import NumberReader, mappings, parsed
from spanledger.ledger.facts import ModelCallFact, Role
from spanledger.ledger.spans import Content, Message, SpanData

SCOPE = "gemini-cli"

_ROLES: dict[str, Role] = {"llm_call": "model", "tool_call": "tool", "agent_call": "agent"}


class GeminiCli(Reader):
    tool_call_id_names = (*Reader.tool_call_id_names, "gen_ai.tool.call_id")
    operation_roles = Reader.operation_roles | _ROLES
    kind_name = OPERATION

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        call.provider = call.provider or "gcp.gemini"
        call.embedding = "embedding" in (call.request_model or "")

    def add_thoughts(self, span: SpanData, call: ModelCallFact) -> None:
        gemini.add_thoughts(call)

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        get = span.attributes.get
        prompt = gemini.read_contents(parsed(get("gen_ai.input.messages")))
        if prompt and isinstance(instructions := parsed(get("gen_ai.system_instructions")), str):
            prompt.insert(0, Message("system", instructions))
        answer = parsed(get("gen_ai.output.messages"))
        chunks = mappings(answer if isinstance(answer, list) else [answer])
        parts = [part for chunk in chunks for part in mappings(chunk.get("parts"))]
        return Content(prompt, gemini.read_content({"role": "model", "parts": parts})[-1] if parts else None)
