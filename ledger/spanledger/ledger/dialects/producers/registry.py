"""Which producer wrote a span, and so which reader it needs.

The span's instrumentation scope decides, or else a telltale attribute. Some file formats lose the scope, and
`likely_scope` then restores it. Only spans of different scopes merge, so without it a call that a framework and a
provider's client both describe would count twice.
"""

import re
from functools import lru_cache
from typing import NamedTuple, TypeVar

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.producers import (
    anthropic,
    bedrock,
    claude_code,
    codex,
    crewai,
    dspy,
    gemini_cli,
    google,
    langfuse,
    langsmith,
    litellm,
    meter,
    microsoft,
    mlflow,
    official,
    openinference,
    openlit,
    openllmetry,
    openrouter,
    pydantic,
    spring_ai,
    strands,
    vercel,
)
from spanledger.ledger.dialects.producers.agent_logs import AgentLogs
from spanledger.ledger.dialects.producers.conventions import OPERATION, Reader, UnknownLogs
from spanledger.ledger.facts import Origin
from spanledger.ledger.spans import Attributes

_R = TypeVar("_R", bound=Reader)

UNKNOWN_LOGS = UnknownLogs()
_CONVENTION = Reader()
_CODEX = codex.Codex()
_OPENROUTER = openrouter.OpenRouterBroadcast()
_SEMANTIC_KERNEL = microsoft.SemanticKernel()

# A scope matches its own name and the names beneath it. The first match wins.
_BY_SCOPE: dict[str, Reader] = {
    meter.SCOPE: meter.Meter(),
    "com.anthropic.sdk": anthropic.AnthropicSdk(),
    "opentelemetry.instrumentation.langchain": openllmetry.OpenLlmetryLangChain(),
    "opentelemetry.instrumentation.anthropic": openllmetry.OpenLlmetryAnthropic(),
    "opentelemetry.instrumentation.openai": openllmetry.OpenLlmetry(),
    "opentelemetry.instrumentation.openai_v2": _CONVENTION,
    "opentelemetry.util.genai": _CONVENTION,
    "opentelemetry.instrumentation.google_genai": official.GoogleGenAi(),
    "opentelemetry.instrumentation.genai": _CONVENTION,
    "opentelemetry.instrumentation.bedrock": bedrock.OpenLlmetryBedrock(),
    "opentelemetry.instrumentation.botocore.bedrock-runtime": bedrock.Botocore(),
    "opentelemetry.instrumentation.vertexai": _CONVENTION,
    "opentelemetry.instrumentation.crewai": crewai.OpenLlmetryCrewAi(),
    "openinference.instrumentation.crewai": crewai.OpenInferenceCrewAi(),
    "openinference.instrumentation.claude_agent_sdk": anthropic.OpenInferenceAgentSdk(),
    "openinference.instrumentation.llama_index": openinference.LlamaIndex(),
    "openinference.instrumentation.dspy": dspy.Dspy(),
    "openinference.instrumentation": openinference.OpenInference(),
    "langsmith": langsmith.LangSmith(),
    "pydantic-ai": pydantic.PydanticAi(),
    "strands": strands.Strands(),
    "gcp.vertex.agent": google.Adk(),
    "gen_ai": vercel.Vercel7(),
    claude_code.SCOPE: claude_code.ClaudeCode(),
    "logfire.openai": pydantic.Logfire(),
    "logfire.anthropic": pydantic.Logfire(),
    "openlit": openlit.OpenLit(),
    "litellm": litellm.LiteLlm(),
    "semantic_kernel": _SEMANTIC_KERNEL,
    "Microsoft.SemanticKernel": _SEMANTIC_KERNEL,
    "agent_framework": microsoft.AgentFramework(),
    gemini_cli.SCOPE: gemini_cli.GeminiCli(),
}
_LOGS_BY_SCOPE: dict[str, AgentLogs] = {
    claude_code.SCOPE: claude_code.ClaudeCodeLogs(),
    codex.LOG_SCOPE: codex.CodexLogs(),
    gemini_cli.SCOPE: gemini_cli.GeminiCliLogs(),
    gemini_cli.QWEN_SCOPE: gemini_cli.QwenCodeLogs(),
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
    google.GENKIT_TYPE: google.Genkit(),
    langfuse.TYPE: langfuse.Langfuse(),
    mlflow.SPAN_TYPE: mlflow.Mlflow(),
    spring_ai.KIND: spring_ai.SpringAi(),
    openllmetry.REQUEST_TYPE: openllmetry.OpenLlmetry(),
    openllmetry.SPAN_KIND: openllmetry.OpenLlmetry(),
}
_TELLTALES = frozenset(_BY_ATTRIBUTE)
_MODEL_KEYS = ("gen_ai.request.model", "gen_ai.response.model")
_GENAI_KEYS = _TELLTALES | _CONVENTION.usage_keys | {OPERATION, names.MARKER, *_MODEL_KEYS}


def _listed_for(scope: str, readers: dict[str, _R]) -> _R | None:
    return next((reader for name, reader in readers.items() if f"{scope}.".startswith(f"{name}.")), None)


@lru_cache(maxsize=1024)
def _reader_of_scope(scope: str) -> Reader | None:
    return _listed_for(scope, _BY_SCOPE)


@lru_cache(maxsize=1024)
def agent_logs_of(scope: str) -> AgentLogs | None:
    return _listed_for(scope.replace("::", "."), _LOGS_BY_SCOPE)  # a scope from Rust may be a module's path


def reader_for(origin: Origin, attributes: Attributes) -> Reader:
    if reader := _reader_of_scope(origin.scope):
        return reader
    if not _TELLTALES.isdisjoint(attributes):
        return next(reader for name, reader in _BY_ATTRIBUTE.items() if name in attributes)
    if attributes.get(OPERATION) in microsoft.KERNEL_OPERATIONS:
        return _SEMANTIC_KERNEL
    if "target" in attributes and codex.wrote_span(attributes):
        return _CODEX
    return _OPENROUTER if origin.service == openrouter.SERVICE else _BY_SHARED_SCOPE.get(origin.scope, _CONVENTION)


def is_genai(scope: str, attributes: Attributes) -> bool:
    """A quick test for span hooks: whether the ledger wants this span for its own sake."""
    return _reader_of_scope(scope) is not None or not _GENAI_KEYS.isdisjoint(attributes)


_OPENINFERENCE, _PROVIDER = openinference.SPAN_KIND, "gen_ai.provider.name"


class _Signature(NamedTuple):
    """How to recognise the spans of one scope without that scope."""

    scope: str
    keys: tuple[str, ...] = ()
    """The span has a key that begins with each of these. The provider's key is matched as `key=value`."""
    name: str = ""
    """A pattern for the beginning of the span's name."""
    version: str = ""
    """The scope's version, where the reader depends on it."""


# Siblings write such spans too, so the scope is trusted only as its oldest release is.
_UNSURE = "0"

# The first that fits decides. Wrappers come first, since they pass on the attributes of what they wrap.
_SIGNATURES = (
    _Signature("openinference.instrumentation.google_adk", (_OPENINFERENCE, "gcp.vertex.agent.")),
    _Signature("openinference.instrumentation.bedrock", (_OPENINFERENCE,), r"bedrock\."),
    _Signature("openinference.instrumentation.litellm", (_OPENINFERENCE,), r"a?(completion|embedding)$"),
    _Signature("openinference.instrumentation.anthropic", (_OPENINFERENCE,), r"(beta\.)?messages\.|(Async)?Messages"),
    _Signature("openinference.instrumentation.google_genai", (_OPENINFERENCE,), r"(Async)?GenerateContent"),
    _Signature("openinference.instrumentation.agno", (_OPENINFERENCE,), r"[A-Z]\w+\.a?invoke(_stream)?$"),
    _Signature(
        "openinference.instrumentation.openai", (_OPENINFERENCE,), r"((Chat)?Completion|Response|CreateEmbed\w+)$"
    ),
    _Signature("openinference.instrumentation.openai_agents", (_OPENINFERENCE,), r"(response|generation)$"),
    _Signature("openinference.instrumentation.crewai", (_OPENINFERENCE, "crew_id")),
    _Signature("openinference.instrumentation.claude_agent_sdk", (_OPENINFERENCE,), r"Claude(AgentSDK|SDKClient)\."),
    _Signature("openinference.instrumentation.dspy", (_OPENINFERENCE,), r"\w*LM\.(__call__|acall)$"),
    _Signature("openinference.instrumentation.llama_index", (_OPENINFERENCE,), r"[A-Z]\w+\.\w+$", _UNSURE),
    _Signature("openinference.instrumentation.langchain", (_OPENINFERENCE, "metadata"), version=_UNSURE),
    _Signature("langsmith", ("langsmith.span.kind",)),
    _Signature("ai", ("ai.operationId",)),
    _Signature("litellm", ("gen_ai.cost.",)),
    _Signature("litellm", name=r"litellm_request$|raw_gen_ai_request$"),
    _Signature("openinference.instrumentation", (_OPENINFERENCE,)),
    _Signature("com.anthropic.sdk.python", name=r"anthropic\.(beta\.)?messages\."),
    _Signature("com.anthropic.sdk.python", ("anthropic.usage.",)),
    _Signature("com.anthropic.claude_code.tracing", name=r"claude_code\."),
    _Signature("opentelemetry.instrumentation.anthropic", name=r"anthropic\.(chat|completion)$"),
    _Signature("opentelemetry.instrumentation.openai.v1", name=r"openai\.(chat|completion|embeddings|response)$"),
    _Signature("opentelemetry.instrumentation.langchain", ("traceloop.association.properties.ls_",)),
    _Signature("opentelemetry.instrumentation.langchain", ("gen_ai.task.",)),
    _Signature("opentelemetry.instrumentation.langchain", ("traceloop.",), r"(Azure)?Chat[A-Z]\w+\.chat$"),
    _Signature("gcp.vertex.agent", ("gcp.vertex.agent.", "gen_ai.system\n"), version="1.x"),
    _Signature("gcp.vertex.agent", ("gcp.vertex.agent.",)),
    _Signature("pydantic-ai", ("pydantic_ai.",)),
    _Signature("pydantic-ai", ("model_request_parameters",)),
    _Signature("pydantic-ai", ("gen_ai.agent.call.id",)),
    _Signature("strands.telemetry.tracer", ("gen_ai.event.start_time",)),
    _Signature("gen_ai", ("gen_ai.client.operation.duration",)),
    _Signature("langfuse-sdk", ("langfuse.observation.type",)),
    _Signature("mlflow.tracing.provider", ("mlflow.spanType",)),
    _Signature("genkit-tracer", ("genkit:",)),
    _Signature("logfire.anthropic", ("logfire.msg", "request_data"), "Message with"),
    _Signature("logfire.openai", ("logfire.msg", "request_data")),
    _Signature("openlit.instrumentation.google_ai_studio", ("gen_ai.client.token.usage", f"{_PROVIDER}=gemini")),
    _Signature("openlit.instrumentation.openai", ("gen_ai.client.token.usage", "openai.api.type")),
    _Signature("openlit.instrumentation", ("gen_ai.client.token.usage",)),
    _Signature("agent_framework", ("agent_framework.",)),
    _Signature("agent_framework", ("gen_ai.request.choice.count", f"{_PROVIDER}=gcp."), "chat "),
    _Signature("semantic_kernel", ("gen_ai.system\n", "gen_ai.response.finish_reason\n"), "chat "),
    _Signature("gemini-cli", ("gen_ai.agent.description",), r"(llm|tool|agent)_call$|schedule_tool_calls$"),
    _Signature("opentelemetry.instrumentation.crewai", (f"{_PROVIDER}=crewai",)),
    _Signature("opentelemetry.instrumentation.botocore.bedrock-runtime", ("aws.request_id", "gen_ai.")),
    _Signature("opentelemetry.instrumentation.bedrock", (f"{_PROVIDER}=aws.bedrock", "gen_ai.usage.cache_creation")),
    _Signature("opentelemetry.instrumentation.google_genai", ("gen_ai.operation.name",), "generate_content ", _UNSURE),
)
_TESTS = [(one, [f"\n{key}" for key in one.keys], re.compile(one.name).match) for one in _SIGNATURES]
_SCOPES_WITH_SIGNATURES = tuple(one.scope for one in _SIGNATURES)


def likely_scope(name: str, attributes: Attributes, hint: str = "") -> tuple[str, str]:
    """Returns the name and version of a span's lost scope, or empty ones. `hint` is another scope of its service."""
    keys = "\n".join(["", *attributes, f"{_PROVIDER}={attributes.get(_PROVIDER)}"])
    for signature, prefixes, fits_name in _TESTS:
        if all(prefix in keys for prefix in prefixes) and fits_name(name):
            return signature.scope, signature.version
    # Had the hinted producer described this model call, the span would have fitted its signature.
    return "" if "gen_ai.request.model" in attributes and hint.startswith(_SCOPES_WITH_SIGNATURES) else hint, ""
