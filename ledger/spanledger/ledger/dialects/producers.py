"""Which reader a span needs."""

from functools import lru_cache

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects import langsmith, openinference, openllmetry, vercel
from spanledger.ledger.dialects.adk import Adk
from spanledger.ledger.dialects.anthropic_sdk import AnthropicSdk
from spanledger.ledger.dialects.convention import OPERATION, Reader
from spanledger.ledger.dialects.official import GoogleGenAi, Official, OpenAiV2
from spanledger.ledger.dialects.openllmetry_langchain import OpenLlmetryLangChain
from spanledger.ledger.dialects.pydantic_ai import PydanticAi
from spanledger.ledger.dialects.strands import Strands
from spanledger.ledger.spans import Attributes

_CONVENTION = Reader()
_OPENINFERENCE = openinference.OpenInference()
_OPENLLMETRY = openllmetry.OpenLlmetry()
_LANGSMITH = langsmith.LangSmith()
_VERCEL = vercel.Vercel()

# A scope matches its own name and the names beneath it.
_BY_SCOPE: dict[str, Reader] = {
    "com.anthropic.sdk": AnthropicSdk(),
    "opentelemetry.instrumentation.langchain": OpenLlmetryLangChain(),
    "opentelemetry.instrumentation.anthropic": openllmetry.OpenLlmetryAnthropic(),
    "opentelemetry.instrumentation.openai": _OPENLLMETRY,
    "opentelemetry.instrumentation.openai_v2": OpenAiV2(),
    "opentelemetry.util.genai": OpenAiV2(),
    "opentelemetry.instrumentation.google_genai": GoogleGenAi(),
    "opentelemetry.instrumentation.genai": Official(),
    "openinference.instrumentation": _OPENINFERENCE,
    "langsmith": _LANGSMITH,
    "pydantic-ai": PydanticAi(),
    "strands": Strands(),
    "gcp.vertex.agent": Adk(),
    "gen_ai": vercel.Vercel7(),
}
# These producers can be given any tracer, so a telltale attribute finds them too.
_BY_ATTRIBUTE: dict[str, Reader] = {
    vercel.OPERATION_ID: _VERCEL,
    openinference.SPAN_KIND: _OPENINFERENCE,
    langsmith.SPAN_KIND: _LANGSMITH,
    openllmetry.REQUEST_TYPE: _OPENLLMETRY,
    openllmetry.SPAN_KIND: _OPENLLMETRY,
}
_TELLTALES = frozenset(_BY_ATTRIBUTE)
_GENAI_SIGNS = _TELLTALES | {
    OPERATION,
    "gen_ai.request.model",
    "gen_ai.response.model",
    names.MARKER,
    *Reader.input_names,
    *Reader.output_names,
}


@lru_cache(maxsize=1024)
def reader_of_scope(scope: str) -> Reader | None:
    return next((reader for name, reader in _BY_SCOPE.items() if f"{scope}.".startswith(f"{name}.")), None)


def reader_for(scope: str, attributes: Attributes) -> Reader:
    if reader := reader_of_scope(scope):
        return reader
    if _TELLTALES.isdisjoint(attributes):
        return _CONVENTION
    return next(reader for name, reader in _BY_ATTRIBUTE.items() if name in attributes)


def is_genai(scope: str, attributes: Attributes) -> bool:
    """A quick test for span hooks: whether the ledger wants this span for its own sake."""
    return reader_of_scope(scope) is not None or not _GENAI_SIGNS.isdisjoint(attributes)
