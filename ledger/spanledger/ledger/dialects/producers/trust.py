"""How far each producer's counts are trusted, and on what evidence.

Trust is listed for one instrumentation scope at a time, because the members of a family are written apart and differ.
A scope that is not listed is taken at its word for the counts that it states, and for none that it omits.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from spanledger.ledger.text import version_numbers

Api = int
"""The API that answered a call, or a set of them as bits. A framework reads the usage of each with other code."""

OPENAI, ANTHROPIC, BEDROCK, GEMINI, XAI, PERPLEXITY, OTHER = (1 << bit for bit in range(7))
NONE, ALL = 0, ~0

# The first match in "provider/model" wins. A gateway answers in OpenAI's form, whatever the model is.
_APIS = [
    (re.compile(pattern), api)
    for pattern, api in (
        (r"[^/]*(bedrock|aws)", BEDROCK),
        (r"[^/]*(openai|azure|openrouter|litellm|portkey)", OPENAI),
        (r"anthropic|.*claude", ANTHROPIC),
        (r"google|gcp|vertex|.*gemini", GEMINI),
        (r"x[_-]?ai", XAI),
        (r"perplexity", PERPLEXITY),
        (r"/(\w+\.)?[a-z]+\.[a-z]", BEDROCK),
        (r"[^/]*/(gpt-\d|o\d)", OPENAI),
    )
]


@lru_cache(maxsize=1024)
def api_of(provider: str | None, model: str | None) -> Api:
    named = f"{provider or ''}/{model or ''}".lower()
    return next((api for pattern, api in _APIS if pattern.match(named)), OTHER)


class Trust(NamedTuple):
    """What is known of one producer. Each `Api` field names the APIs for which its statement holds."""

    evidence: str
    reads: Api = NONE
    writes: Api = NONE
    """It reports cache reads, or writes, so an absent count means that there were none."""
    since: str = ""
    writes_since: str = ""
    """The first releases that report the cache, and writes if that came later. A span with no version is current."""
    false_zeros: bool = False
    """It writes a 0 for a cache count that it has not read."""
    copies_usage: bool = False
    """A usage object on its spans is whole, and not its own extract of one."""
    input_as_sent: Api = NONE
    """Its input is the provider's count, which leaves out the cache. Other inputs include it, as conventions ask."""
    output_as_sent: Api = NONE
    """Its output is the provider's count, from which some sellers leave out the reasoning."""
    output_whole: Api = NONE
    """It adds the reasoning to the output wherever the seller leaves it out."""
    output_unchecked: bool = False
    """Its siblings differ in that, so its output may be either."""
    states_reasoning: bool = False
    """An absent count of reasoning means that there was none."""
    own_total: bool = False
    """It adds up its total itself, so the total does not show what the other counts leave out."""
    marks_responses_api: bool = False
    """It says when it used the Responses API, so its other calls are chat completions."""
    sees_replays: bool = False
    """Its spans time a layer that can answer from a cache in the process, and do not say when that happened."""
    replays_lack_ids: bool = False
    """A replay has no response id, which most of its real calls have."""


_RAW_INPUT = ANTHROPIC | BEDROCK
_OI, _OTEL, _LIT = "openinference.instrumentation", "opentelemetry.instrumentation", "openlit.instrumentation"


def _whole(evidence: str) -> Trust:
    return Trust(evidence, ALL, ALL, output_whole=ALL)


def _langchain(evidence: str) -> Trust:
    """LangChain's integrations count for it. That of xAI adds reasoning to the output, and `ChatOpenAI` does not."""
    checked = ANTHROPIC | BEDROCK | GEMINI | XAI
    return Trust(evidence, checked | OPENAI, output_whole=checked, output_as_sent=~checked, sees_replays=True)


_openlit = Trust("source of 1.45", false_zeros=True, own_total=True, states_reasoning=True)._replace


# A key is a scope, which covers the scopes beneath it. After a colon comes a variant, which the scope's reader names.
_CHECKED: dict[str, Trust] = {
    "spanledger": Trust("our own blocks, whose caller may omit the cache", output_whole=ALL),
    "spanledger.meter": _whole("it reads the provider's answer"),
    # Providers' SDKs, coding agents and gateways
    "com.anthropic.sdk.python": _whole("capture of 2.25"),
    "com.anthropic.claude_code": _whole("captures"),
    "com.anthropic.claude_code:own names": _whole("captures")._replace(input_as_sent=ALL),
    "codex": _whole("captures of 0.177"),
    "gemini-cli": Trust("capture", output_as_sent=ALL),
    "gemini-cli:logs": Trust("captures and source of 0.72", ALL, ALL, output_as_sent=ALL, states_reasoning=True),
    "qwen-code:logs": Trust("capture of 0.24", ALL, output_whole=~GEMINI, output_as_sent=GEMINI),
    "github.copilot": Trust("captures of 1.0", ALL, ALL),
    "xai_sdk": Trust("source of 1.21", output_as_sent=ALL),
    "openrouter": _whole("OpenRouter's documentation of Broadcast"),
    "litellm": Trust("captures and source of 1.115", copies_usage=True, output_whole=ALL),
    # Frameworks
    "pydantic-ai": Trust(
        "captures of 2.85", ALL, ALL, output_as_sent=OPENAI, output_whole=~OPENAI, states_reasoning=True
    ),
    "pydantic-ai:known host": _whole("captures of 2.85"),
    "strands": Trust("capture, and source of 1.70", ~OTHER, ~OTHER, output_whole=GEMINI),
    "gcp.vertex.agent": _whole("capture and source of 2.17"),
    "gcp.vertex.agent:version 1": Trust("capture of 1.26"),
    "ai": _whole("captures of 6, and source of its providers")._replace(output_whole=~(OPENAI | OTHER), own_total=True),
    "ai:version 5": Trust("captures", output_whole=~(OPENAI | OTHER)),
    "ai:version 5 stream": Trust("captures", reads=ALL, output_whole=~(OPENAI | OTHER)),
    "gen_ai": _whole("capture of Vercel's 7")._replace(output_whole=~(OPENAI | OTHER)),
    "genkit-tracer": Trust("captures", copies_usage=True),
    "agent_framework": Trust("captures of 1.26", output_as_sent=ALL, own_total=True),
    "agent_framework:latest": Trust("captures of 1.26", output_as_sent=ALL, own_total=True, states_reasoning=True),
    "semantic_kernel": Trust("captures", input_as_sent=BEDROCK, output_as_sent=ALL),
    "org.springframework.boot": Trust("Spring AI's source", input_as_sent=_RAW_INPUT),
    # Tracing libraries
    "logfire.openai": Trust("captures of 6.2", ALL, ALL, copies_usage=True),
    "logfire.anthropic": Trust("captures of 6.2", ALL, ALL, copies_usage=True),
    "langsmith": Trust("its usage may be the application's own", own_total=True),
    "langsmith:langchain": _langchain("capture")._replace(reads=NONE, copies_usage=True, own_total=True),
    "langfuse-sdk:langchain": _langchain("capture and source of 5.3")._replace(reads=NONE, copies_usage=True),
    "langfuse-sdk:openai": Trust("capture and source of 5.3", copies_usage=True),
    "mlflow.tracing.provider:langchain": _langchain("capture, and source of 3.19"),
    # OpenInference
    f"{_OI}.openai": Trust("captures", ALL, ALL, "0.1.23", "0.1.61", output_as_sent=ALL),
    f"{_OI}.openai_agents": Trust("capture", ALL, ALL, "0.1.7", "2.5.0"),
    f"{_OI}.openai_agents:generation": Trust("source of 2.6", output_as_sent=ALL),
    f"{_OI}.anthropic": Trust("source of 3.1", ALL, ALL, "0.1.15"),
    f"{_OI}.claude_agent_sdk": _whole("captures of 0.1.22"),
    f"{_OI}.bedrock": Trust("capture", ALL, ALL, "0.1.36"),
    f"{_OI}.bedrock:bedrock.invoke_model_with_response_stream": Trust("capture of 0.1.61"),
    f"{_OI}.google_genai": _whole("capture")._replace(since="0.1.12"),
    f"{_OI}.google_adk": Trust("capture and source of 1.1", output_whole=ALL),
    f"{_OI}.vertexai": Trust("source of 0.1.29", output_as_sent=ALL),
    f"{_OI}.groq": Trust("source of 0.1.33", ALL, since="0.1.28"),
    f"{_OI}.litellm": _whole("capture")._replace(since="0.1.16", sees_replays=True),
    f"{_OI}.langchain": _langchain("captures")._replace(since="0.1.55", copies_usage=True),
    f"{_OI}.dspy:printed": _whole("capture and source of DSPy 3.5")._replace(sees_replays=True),
    f"{_OI}.llama_index": Trust(
        "capture, and source of 4.6", OPENAI | ANTHROPIC, ANTHROPIC, "4.2.0", output_as_sent=ALL
    ),
    f"{_OI}.llama_index:responses": Trust("source of 4.6", output_as_sent=ALL),
    f"{_OI}.agno": Trust(
        "source of 1.0 and of Agno", ~OTHER, ~OTHER, "0.1.17", input_as_sent=_RAW_INPUT, output_as_sent=ALL
    ),
    "@arizeai/openinference-instrumentation-openai": Trust("source of 4.4", ALL, ALL, "4.4.6", output_as_sent=ALL),
    "@arizeai/openinference-instrumentation-anthropic": Trust("source of 0.2.8", ALL, ALL, "0.2.8"),
    "@arizeai/openinference-instrumentation-bedrock": Trust("source of 0.5.1", input_as_sent=ALL),
    "@arizeai/openinference-instrumentation-langchain": _langchain("source of 4.2")._replace(copies_usage=True),
    # OpenLLMetry
    f"{_OTEL}.openai": Trust("capture, and source of 0.62", ALL, since="0.39.2", output_as_sent=ALL),
    f"{_OTEL}.anthropic": Trust("captures", ALL, ALL, "0.33.4"),
    f"{_OTEL}.bedrock": Trust("captures", ALL, ALL, "0.62.0", input_as_sent=ALL),
    f"{_OTEL}.google_generativeai": Trust("capture, and source of 0.62", ALL, output_as_sent=ALL),
    f"{_OTEL}.groq": Trust("source of 0.62", ALL, since="0.62.0"),
    f"{_OTEL}.mistralai": Trust("source of 0.62", ALL, since="0.62.1"),
    f"{_OTEL}.litellm": Trust("source of 0.62", ALL, output_whole=ALL, sees_replays=True),
    f"{_OTEL}.openai_agents": Trust("source of 0.62", output_as_sent=ALL),
    f"{_OTEL}.llamaindex": Trust("source of 0.62", OPENAI | ANTHROPIC, ANTHROPIC, "0.62.1", input_as_sent=ANTHROPIC),
    f"{_OTEL}.langchain": _langchain("captures")._replace(since="0.39.3", own_total=True, replays_lack_ids=True),
    f"{_OTEL}.langchain:mended": _langchain("our own handler")._replace(writes=ALL, own_total=True, sees_replays=False),
    "@traceloop/instrumentation-anthropic": Trust("source of 0.27", ALL, ALL, "0.27.0", input_as_sent=ALL),
    "@traceloop/instrumentation-langchain": _langchain("source of 0.27")._replace(reads=NONE),
    # OpenTelemetry's own. OpenLLMetry's instrumentor of Vertex AI has the same scope as theirs.
    f"{_OTEL}.openai_v2": Trust("captures of 2.4b0", output_as_sent=ALL),
    "opentelemetry.util.genai": Trust("capture of openai-v2 2.4b0", output_as_sent=OPENAI),
    f"{_OTEL}.vertexai": Trust("source", output_as_sent=ALL),
    f"{_OTEL}.google_genai": _whole("capture")._replace(since="1.0"),
    f"{_OTEL}.botocore.bedrock-runtime": Trust("capture", ALL, ALL, "0.66", input_as_sent=ALL),
    f"{_OTEL}.botocore.bedrock-runtime:invoke": Trust("capture of 0.66b2", input_as_sent=ALL),
    f"{_OTEL}.genai.openai": Trust(
        "source of 1.3b0", ALL, ALL, output_as_sent=ALL, states_reasoning=True, marks_responses_api=True
    ),
    f"{_OTEL}.genai.anthropic": _whole("capture of 1.3b0"),
    f"{_OTEL}.genai.bedrock": Trust("source of 1.3b0", ALL, ALL, input_as_sent=ALL),
    f"{_OTEL}.genai.langchain": _langchain("capture and source of 1.3b0")._replace(writes=~OTHER),
    f"{_OTEL}.genai.portkey": Trust("source of 1.3b0", ALL, ALL),
    f"{_OTEL}.genai.dspy": Trust("source of 1.3b0", ALL, sees_replays=True),
    # OpenLIT
    f"{_LIT}.openai": _openlit(reads=ALL, writes=ALL, output_as_sent=ALL),
    f"{_LIT}.anthropic": _openlit(reads=ALL, writes=ALL, input_as_sent=ALL),
    f"{_LIT}.bedrock": _openlit(reads=ALL, writes=ALL, input_as_sent=ALL),
    f"{_LIT}.claude_agent_sdk": _openlit(reads=ALL, writes=ALL),
    f"{_LIT}.litellm": _openlit(reads=ALL, writes=ALL, output_whole=ALL, sees_replays=True),
    f"{_LIT}.langchain": _langchain("source of 1.45")._replace(false_zeros=True, own_total=True),
    f"{_LIT}.google_ai_studio": _openlit(reads=ALL, output_as_sent=ALL),
    f"{_LIT}.google_adk": _openlit(reads=ALL, output_as_sent=ALL),
    f"{_LIT}.vertexai": _openlit(reads=ALL, output_as_sent=ALL, states_reasoning=False),
    **{f"{_LIT}.{client}": _openlit(reads=ALL) for client in ("azure_ai_inference", "cohere", "groq", "mistral")},
    "@openlit/instrumentation-anthropic": Trust("source of 1.15", ALL, ALL, "1.0.0", input_as_sent=ALL),
}

_SIBLING = Trust("none; it belongs to a family whose members differ", output_unchecked=True)
_FAMILIES = {
    ("openlit.", "@openlit/"): _SIBLING._replace(false_zeros=True, own_total=True),
    ("openinference.", "@arizeai/", f"{_OTEL}.", "@traceloop/"): _SIBLING,
}
_STRANGER = Trust("none")


@lru_cache(maxsize=1024)
def trust_in(scope: str, variant: str, version: str | None) -> Trust:
    parts = scope.split(".")
    scopes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    listed = next((_CHECKED[key] for one in scopes for key in (f"{one}:{variant}", one) if key in _CHECKED), None)
    if listed is None:
        return next((trust for prefixes, trust in _FAMILIES.items() if scope.startswith(prefixes)), _STRANGER)
    if _is_before(version, listed.since):
        return listed._replace(reads=NONE, writes=NONE)
    return listed._replace(writes=NONE) if _is_before(version, listed.writes_since) else listed


def _is_before(version: str | None, first: str) -> bool:
    return bool(own := version_numbers(version)) and own < version_numbers(first)
