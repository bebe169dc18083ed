"""What the glue learns of one model call, and the stock instrumentor leaves out."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages.ai import add_usage

from spanledger.instrumentation._shared.call_figures import Stopwatch, response_attributes, usage_attributes
from spanledger.ledger import attributes as names
from spanledger.ledger.dialects import langchain_messages as langchain
from spanledger.ledger.dialects.messages import new_messages
from spanledger.ledger.dialects.raw_usage import langchain_usage
from spanledger.ledger.dialects.reading import plain
from spanledger.ledger.dialects.responses import read_response
from spanledger.ledger.dialects.values import NumberReader, mapping
from spanledger.ledger.facts import Reply, Usage
from spanledger.ledger.spans import Content, Message
from spanledger.ledger.text import label


class ModelRun:
    def __init__(self, prompt: list[Message]) -> None:
        self.watch = Stopwatch()
        self.content = Content(prompt)
        self._reply = Reply(Usage())
        self._streamed_usage: Any = None

    @classmethod
    def of_chat(cls, messages: Sequence[Any]) -> "ModelRun":
        return cls(new_messages([vars(one) for one in messages], langchain.role_of, langchain.read_message))

    def chunk(self, token: Any, message: Any) -> None:
        """Usage is added up as it comes, since a stream that fails inside `invoke` hands over no partial answer."""
        if self.watch.first_text_ms is None:
            self.watch.stream_item(visible_text=bool(getattr(message, "text", None) if message is not None else token))
        if usage := getattr(message, "usage_metadata", None):
            self._streamed_usage = add_usage(self._streamed_usage, usage)
            self._reply.usage = langchain_usage(self._streamed_usage, NumberReader())

    def finish(self, result: Any) -> None:
        generations = (result.generations or [[]])[0]
        if not generations:
            return
        first = generations[0]
        message = getattr(first, "message", None)
        fields = {**vars(message), "type": "ai"} if message is not None else {"type": "ai", "content": first.text}
        fields["response_metadata"] = {**mapping(first.generation_info), **mapping(fields.get("response_metadata"))}
        reply = langchain.read_reply(fields, NumberReader(), result.llm_output)
        if reply.usage.input is None:
            reply.usage = _completion_usage(mapping(result.llm_output)) or self._reply.usage
        self._reply = _unparsed_reply(fields["response_metadata"]) or reply
        self.content.result = answer = langchain.read_message(fields)[-1]
        for call in answer.tool_calls:
            call.arguments = plain(call.arguments)  # a copy, since the tool may change them before they are written

    def attributes(self) -> dict[str, Any]:
        reply, answer = self._reply, self.content.result
        return {
            **usage_attributes(reply.usage),
            **self.watch.attributes(),
            **response_attributes(None if reply.cache_hit else reply.response_id, reply.model, reply.finish_reason),
            names.SERVICE_TIER: reply.service_tier,
            names.CACHE_HIT: reply.cache_hit,
            names.HAD_EVENT: True if answer and answer.tool_calls else None,
        }


def _unparsed_reply(metadata: Mapping[str, Any]) -> Reply | None:
    """OpenAI's client raises where a structured answer is cut short or does not validate. It is billed all the same."""
    body = mapping(metadata.get("body"))
    if metadata.get("status_code") != 200 or not mapping(body.get("usage")):
        return None
    reply = read_response(body, NumberReader())
    reply.finish_reason = reply.finish_reason or label(body.get("status"))
    return reply


def _completion_usage(llm_output: Mapping[str, Any]) -> Usage | None:
    """Text-completion models have no message to carry their usage."""
    counts = mapping(llm_output.get("token_usage"))
    return Usage(counts.get("prompt_tokens"), counts.get("completion_tokens")) if "prompt_tokens" in counts else None
