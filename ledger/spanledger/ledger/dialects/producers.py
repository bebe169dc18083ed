"""Which reader a span needs."""

from functools import lru_cache

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects import (
    bedrock,
    crewai,
    gemini_cli,
    genkit,
    langfuse,
    langsmith,
    litellm,
    meter,
    mlflow,
    openinference,
    openllmetry,
    openrouter,
    semantic_kernel,
    spring_ai,
    vercel,
)
from spanledger.ledger.dialects.adk import Adk
from spanledger.ledger.dialects.agent_framework import AgentFramework
from spanledger.ledger.dialects.anthropic_sdk import AnthropicSdk
from spanledger.ledger.dialects.claude_code import ClaudeCode, OpenInferenceAgentSdk
from spanledger.ledger.dialects.convention import OPERATION, Reader
from spanledger.ledger.dialects.llama_index import LlamaIndex
from spanledger.ledger.dialects.logfire import Logfire
from spanledger.ledger.dialects.official import GoogleGenAi, Official, OpenAiV2, VertexAi
from spanledger.ledger.dialects.openlit import OpenLit
from spanledger.ledger.dialects.openllmetry_langchain import OpenLlmetryLangChain
from spanledger.ledger.dialects.pydantic_ai import PydanticAi
from spanledger.ledger.dialects.strands import Strands
from spanledger.ledger.facts import Origin
from spanledger.ledger.spans import Attributes

_CONVENTION = Reader()
_OPENROUTER = openrouter.OpenRouterBroadcast()
_SEMANTIC_KERNEL = semantic_kernel.SemanticKernel()

# A scope matches its own name and the names beneath it. The first match wins.
_BY_SCOPE: dict[str, Reader] = {
    meter.SCOPE: meter.Meter(),
    "com.anthropic.sdk": AnthropicSdk(),
    "opentelemetry.instrumentation.langchain": OpenLlmetryLangChain(),
    "opentelemetry.instrumentation.anthropic": openllmetry.OpenLlmetryAnthropic(),
    "opentelemetry.instrumentation.openai": openllmetry.OpenLlmetry(),
    "opentelemetry.instrumentation.openai_v2": OpenAiV2(),
    "opentelemetry.util.genai": OpenAiV2(),
    "opentelemetry.instrumentation.google_genai": GoogleGenAi(),
    "opentelemetry.instrumentation.genai": Official(),
    "opentelemetry.instrumentation.bedrock": bedrock.OpenLlmetryBedrock(),
    "opentelemetry.instrumentation.botocore.bedrock-runtime": bedrock.Botocore(),
    "opentelemetry.instrumentation.vertexai": VertexAi(),
    "opentelemetry.instrumentation.crewai": crewai.OpenLlmetryCrewAi(),
    "openinference.instrumentation.crewai": crewai.OpenInferenceCrewAi(),
    "openinference.instrumentation.claude_agent_sdk": OpenInferenceAgentSdk(),
    "openinference.instrumentation.llama_index": LlamaIndex(),
    "openinference.instrumentation": openinference.OpenInference(),
    "langsmith": langsmith.LangSmith(),
    "pydantic-ai": PydanticAi(),
    "strands": Strands(),
    "gcp.vertex.agent": Adk(),
    "gen_ai": vercel.Vercel7(),
    "com.anthropic.claude_code": ClaudeCode(),
    "logfire.openai": Logfire(),
    "logfire.anthropic": Logfire(),
    "openlit": OpenLit(),
    "litellm": litellm.LiteLlm(),
    "semantic_kernel": _SEMANTIC_KERNEL,
    "Microsoft.SemanticKernel": _SEMANTIC_KERNEL,
    "agent_framework": AgentFramework(),
    gemini_cli.SCOPE: gemini_cli.GeminiCli(),
}
# These scopes also have spans that are not about models, so they choose a reader but make no span wanted.
_BY_SHARED_SCOPE: dict[str, Reader] = {
    "langfuse-sdk": langfuse.Langfuse(),
    "mlflow.tracing.provider": mlflow.Mlflow(),
    "org.springframework.boot": spring_ai.SpringAi(),
}
# These producers can be given any tracer, so a telltale attribute finds them too.
_BY_ATTRIBUTE: dict[str, Reader] = {
    vercel.OPERATION_ID: vercel.Vercel(),
    openinference.SPAN_KIND: openinference.OpenInference(),
    langsmith.SPAN_KIND: langsmith.LangSmith(),
    litellm.CALL_ID: litellm.LiteLlm(),
    genkit.TYPE: genkit.Genkit(),
    langfuse.TYPE: langfuse.Langfuse(),
    mlflow.SPAN_TYPE: mlflow.Mlflow(),
    spring_ai.KIND: spring_ai.SpringAi(),
    openllmetry.REQUEST_TYPE: openllmetry.OpenLlmetry(),
    openllmetry.SPAN_KIND: openllmetry.OpenLlmetry(),
}
_TELLTALES = frozenset(_BY_ATTRIBUTE)
_MODEL_KEYS = ("gen_ai.request.model", "gen_ai.response.model")
_GENAI_SIGNS = _TELLTALES | _CONVENTION.usage_keys | {OPERATION, names.MARKER, *_MODEL_KEYS}


@lru_cache(maxsize=1024)
def reader_of_scope(scope: str) -> Reader | None:
    return next((reader for name, reader in _BY_SCOPE.items() if f"{scope}.".startswith(f"{name}.")), None)


def reader_for(origin: Origin, attributes: Attributes) -> Reader:
    if reader := reader_of_scope(origin.scope):
        return reader
    if not _TELLTALES.isdisjoint(attributes):
        return next(reader for name, reader in _BY_ATTRIBUTE.items() if name in attributes)
    if attributes.get(OPERATION) in semantic_kernel.OPERATIONS:
        return _SEMANTIC_KERNEL
    return _OPENROUTER if origin.service == openrouter.SERVICE else _BY_SHARED_SCOPE.get(origin.scope, _CONVENTION)


def is_genai(scope: str, attributes: Attributes) -> bool:
    """A quick test for span hooks: whether the ledger wants this span for its own sake."""
    return reader_of_scope(scope) is not None or not _GENAI_SIGNS.isdisjoint(attributes)
