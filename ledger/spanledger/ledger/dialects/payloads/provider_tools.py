"""Work that a provider does for an answer and bills beside the tokens: its tools, grounding and guardrails.

We know which kinds are free. Any other kind is counted in a unit that has no rate, so that its call gets a caveat.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from spanledger.ledger.dialects.payloads.vocabulary import words_of
from spanledger.ledger.dialects.values import NumberReader, dig, first_of, mapping, mappings, parsed
from spanledger.ledger.facts import Usage
from spanledger.ledger.usage_arithmetic import SEARCH_CONTEXT, TOOL_PROMPT, UNKNOWN_TOOL, add_unit

# The unit that a tool is billed in, by a word in its name. A tool with None costs only its tokens.
_UNITS: dict[str, str | None] = {
    "fetch": None,
    "url_context": None,
    "tool_search": None,
    "mcp": None,
    "advisor": None,  # its tokens are a pass of the request
    "file_search": "storage_searches",
    "x_search": "social_searches",
    "search": "web_searches",
    "code": "code_executions",
    "image": "images",
}
_CALL_PARTS = ("server_tool_call", "server_tool_use", "builtin-tool-call")
_RESPONSE_ITEMS = (
    "web_search_call",
    "file_search_call",
    "x_search_call",
    "code_interpreter_call",
    "image_generation_call",
)
_KNOWN_ITEMS = (
    *_RESPONSE_ITEMS,
    # The application runs these, or they cost only their tokens. So does a shell that is not in a container.
    *("function_call", "custom_tool_call", "computer_call", "local_shell_call", "apply_patch_call", "shell_call"),
    *("mcp_call", "tool_search_call", "clock_call"),
)
_GROUNDING_TOOLS = {"google_search": "web_searches", "google_maps": "maps_searches"}
_GUARDRAIL_FIELDS = frozenset(("trace", "amazon-bedrock-trace", "assessments"))
_GROUNDING_FIELDS = ("groundingMetadata", "grounding_metadata")
_SOURCES = ("web", "maps", "image")
_BILLED_CONTEXT = ("url_context_metadata", "executable_code", "file_search_store")
OTHER_WORK = frozenset(
    ("web_search", "search_info", "search_result", "search_results", "amazon-bedrock-guardrailAction")
)
_PROVIDERS_IDS = ("srvtoolu_", "ws_", "fs_", "ci_", "ig_")


def unit_of_part(part: Mapping[str, Any]) -> str | None:
    """Returns the unit that a part of an answer is billed in, if it is a call of a tool that the provider ran."""
    kind = part.get("type")
    if kind in _RESPONSE_ITEMS:
        return _unit(kind, part)
    if kind == "shell_call":
        return "code_executions" if "container" in str(dig(part, "environment", "type")) else None
    run_by_provider = kind in ("tool_call", "tool-call") and (part.get("builtin") or part.get("providerExecuted"))
    if kind not in _CALL_PARTS and not run_by_provider:
        return None
    details = mapping(part.get("server_tool_call") or parsed(part.get("arguments")))
    return _unit(part.get("name") or part.get("toolName") or details.get("type"), {**details, **part})


def unit_of_request(call_id: str | None, name: str | None, arguments: Any) -> str | None:
    """Returns the unit of a provider's tool that a producer wrote as an ordinary tool call. Only its id shows that."""
    return _unit(name, mapping(arguments)) if call_id and call_id.startswith(_PROVIDERS_IDS) else None


def _unit(name: object, call: Mapping[str, Any]) -> str | None:
    if call.get("status") == "failed" or dig(call, "action", "type") not in (None, "search"):
        return None  # opening a page that a search found is free
    spelt = str(name).lower()
    return next((unit for word, unit in _UNITS.items() if word in spelt), UNKNOWN_TOOL)


def add_provider_tools(usage: Usage, units: Sequence[str]) -> None:
    """Counts the tools' calls, unless the provider states its own count, which leaves out unbilled calls."""
    for unit, count in Counter(units).items() if units else ():
        if unit not in (usage.units or ()):
            add_unit(usage, unit, count)


def units_in(body: Mapping[str, Any]) -> list[str]:
    """Returns a unit for each call of a provider's tool that a response lists."""
    items = mappings(body.get("output"))
    units = [unit_of_part(part) for part in items or mappings(body.get("content"))]
    kinds = [str(item.get("type")) for item in items]
    units += [UNKNOWN_TOOL for kind in kinds if kind.endswith("_call") and kind not in _KNOWN_ITEMS]
    if "shell_call_output" in kinds and "code_executions" not in units:  # the application would send its own later
        units.append("code_executions")
    for part in mappings(dig(body, "output", "message", "content")):  # Bedrock's Converse
        units += [UNKNOWN_TOOL] if dig(part, "toolUse", "type") == "server_tool_use" else []
    for choice in mappings(body.get("choices")):
        units += map(_unit_of_groqs_tool, mappings(dig(choice, "message", "executed_tools")))
        called = (str(dig(one, "function", "name")) for one in mappings(dig(choice, "message", "tool_calls")))
        units += [UNKNOWN_TOOL for name in called if name.startswith("$")]  # Moonshot runs these itself
    if "web_searches" in units and str(body.get("model")).startswith("gpt-4"):  # these have another fee for the preview
        units += [UNKNOWN_TOOL for one in mappings(body.get("tools")) if "search_preview" in str(one.get("type"))]
    return [unit for unit in units if unit]


def _unit_of_groqs_tool(tool: Mapping[str, Any]) -> str:
    name = str(tool.get("name") or tool.get("type"))  # the type is `browser_search` for opening a page too
    return "web_searches" if name.endswith("search") else "code_executions" if "python" in name else UNKNOWN_TOOL


def mentions_other_work(body: Mapping[str, Any]) -> bool:
    """True if a response shows searches or a guardrail, in a form that does not say how much of them is billed."""
    is_stopped = "guardrail_intervened" in (body.get("stopReason"), body.get("finish_reason"))
    return is_stopped or any(map(body.get, OTHER_WORK.intersection(body)))


def guardrail_usage(body: Mapping[str, Any], numbers: NumberReader) -> Usage | None:
    """Counts the units of Bedrock's guardrails, which a trace gives for each assessment, or ApplyGuardrail for all."""
    if _GUARDRAIL_FIELDS.isdisjoint(body):
        return None
    usage = Usage()
    trace = mapping(dig(first_of(body, ("trace", "amazon-bedrock-trace")), "guardrail"))
    for used in [mapping(body.get("usage"))] if "assessments" in body else _guardrail_usages(trace):
        for name, count in used.items():
            policies = numbers.count(used.get("automatedReasoningPolicies")) if "Reasoning" in name else None
            if name.endswith("Units"):
                add_unit(usage, "_".join(words_of(name)), (numbers.count(count) or 0) * (policies or 1))
    return usage if usage.units else None


def _guardrail_usages(trace: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for side in trace.values():
        for by_guardrail in mappings(side) or [mapping(side)]:
            for assessed in by_guardrail.values():
                for assessment in mappings(assessed) or [assessed]:
                    yield mapping(dig(assessment, "invocationMetrics", "usage"))


def add_grounding(usage: Usage, body: Mapping[str, Any], raw: Mapping[str, Any], numbers: NumberReader) -> None:
    """Counts Gemini's grounding, and the input that it gave for free. Google bills each distinct query once."""
    for tool in mappings(raw.get("grounding_tool_count")):  # the Interactions API
        add_unit(usage, _GROUNDING_TOOLS.get(str(tool.get("type")), UNKNOWN_TOOL), numbers.count(tool.get("count")))
    candidates = mappings(body.get("candidates")) or [body]
    if not any(first_of(one, _GROUNDING_FIELDS) for one in candidates):
        return
    shown = _shown_by_candidates(candidates)
    web, retrieved = shown["web_search_queries"], shown["retrieval_queries"]
    if shown["maps"] or shown["google_maps_widget_context_token"]:
        web, of_maps = (web, retrieved) if shown["web"] else (set(), web | retrieved)
        add_unit(usage, "maps_searches" if of_maps else "maps_prompts", len(of_maps) or 1)
        retrieved = set()
    add_unit(usage, "web_searches", len(web) + len(shown["image_search_queries"]))
    has_uncounted_search = (shown["web"] and not (web or shown["url_context_metadata"])) or (
        shown["image"] and not (web or shown["image_search_queries"])
    )
    if has_uncounted_search or shown[UNKNOWN_TOOL] or (retrieved and not shown["file_search_store"]):
        add_unit(usage, UNKNOWN_TOOL, 1)
    units = usage.units or {}
    is_searched = any(unit.startswith(("web_", "maps_")) for unit in units)
    if is_searched and UNKNOWN_TOOL not in units and not any(shown[name] for name in _BILLED_CONTEXT):
        add_unit(usage, SEARCH_CONTEXT, units.get(TOOL_PROMPT))


def _shown_by_candidates(candidates: Sequence[Mapping[str, Any]]) -> dict[str, set[str]]:
    """Returns the queries and the kinds of source that an answer shows, under their names in snake case."""
    shown: dict[str, set[str]] = defaultdict(set)
    for candidate in candidates:
        grounding = _in_snake_case(first_of(candidate, _GROUNDING_FIELDS))
        for name, value in grounding.items():
            shown[name] |= (
                set(map(str, filter(None, value))) if name.endswith("queries") and isinstance(value, list) else {name}
            )
        for chunk in mappings(grounding.get("grounding_chunks")):
            for kind, source in _in_snake_case(chunk).items():
                is_file = "file_search_store" in _in_snake_case(source)
                shown["file_search_store" if is_file else kind if kind in _SOURCES else UNKNOWN_TOOL].add(kind)
        if first_of(candidate, ("urlContextMetadata", "url_context_metadata")):
            shown["url_context_metadata"].add("")
        for part in mappings(dig(candidate, "content", "parts")):
            if first_of(part, ("executableCode", "executable_code")):
                shown["executable_code"].add("")
    return shown


def _in_snake_case(fields: Any) -> dict[str, Any]:
    return {"_".join(words_of(str(name))): value for name, value in mapping(fields).items() if value}
