"""Signs of charges beside the tokens, where the answer that would state them is cut off or missing.

A limit on the length of attributes leaves JSON that cannot be parsed, so the signs are found by patterns.
"""

import json
import re
from functools import lru_cache
from typing import Any

from spanledger.ledger.dialects.values import parsed_repr
from spanledger.ledger.facts import CutValue, ModelCallFact
from spanledger.ledger.spans import Attributes

TOOL_KEYS = re.compile(r"tool[._]definitions$|\.tools($|\.\d)")

_SETTINGS = re.compile(r"(parameters|invocation_params|tool[._]definitions|\.tools)$")
_OPENS_A_STRUCTURE = re.compile(r"""\s*(\[\s*)*\{\s*['"]""")
_CHAT_COMPLETION = re.compile(r'"(chat\.completion|chatcmpl-)')
# How requests and answers name the tools that a provider runs, and extra passes.
_PROVIDERS_WORK = re.compile(
    r'"(type|kind|id)": ?"(web_search|file_search|x_search|code_(interpreter|execution)|image_generation|advisor'
    r"|compact|server_tool|builtin|srvtoolu_|ws_|fs_|ci_|ig_|(openai|anthropic|google|xai)\.\w*(search|code))"
    r'|"(google_?[sS]earch|google_?[mM]aps|grounding_?[mM]etadata|web_search_options|server_tool_use|iterations)'
    r'": ?[\[{]|"(providerExecuted|builtin)": ?true'
    r'|"(?<=[\[ ]\{")name": (null|"(web_search|code_execution|advisor)")}'  # all that OpenLLMetry keeps of such a tool
)
_PRICED_TERM = re.compile(r'"(?:service_?[tT]ier|speed|inference_geo)": ?"(flex|priority|batch|(?:ultra)?fast|us)"')
_APPLICATIONS_OWN = re.compile(r'"(properties|\$defs|arguments|args|input|parsed|metadata)": ?(?=\{)')
_skip_json = json.JSONDecoder().raw_decode
_MAX_CACHED_CHARS = 100_000


def note_cut_values(
    call: ModelCallFact, attributes: Attributes, keys: tuple[str, ...], *, has_usage: bool, was_parsed: bool = False
) -> None:
    """Notes what a response or an answer may have lost. Without `has_usage`, the values are only its message."""
    for key in keys:
        if call.cut_value and call.cut_value.shows_charges:
            return
        if _is_cut(attributes.get(key), was_parsed=was_parsed):
            call.cut_value = _loss(call, attributes, key, has_usage=has_usage) or call.cut_value


def names_providers_work(tools: Any) -> bool:
    """True if a request's tools include one that the provider runs and bills. An agent sends the same each time."""
    text = _as_json(tools)
    return (_names_work if len(text) <= _MAX_CACHED_CHARS else _names_work.__wrapped__)(text)


@lru_cache(maxsize=64)
def _names_work(text: str) -> bool:
    return bool(_PROVIDERS_WORK.search(_without_applications_own(text)))


def _loss(call: ModelCallFact, attributes: Attributes, key: str, *, has_usage: bool) -> CutValue | None:
    for name, value in attributes.items():
        if name == key or _SETTINGS.search(name) or TOOL_KEYS.search(name):
            text = _without_applications_own(_as_json(value))
            if _PROVIDERS_WORK.search(text) or {*_PRICED_TERM.findall(text)} - {call.service_tier, call.region}:
                return CutValue(key, shows_charges=True)
    if _CHAT_COMPLETION.search(f'"{call.response_id} {attributes[key]}'):
        return None
    settings = [value for name, value in attributes.items() if _SETTINGS.search(name)]
    return CutValue(key) if any(map(_is_cut, settings)) or (has_usage and not settings) else None


def _as_json(value: Any) -> str:
    """Returns a value as JSON, even if it is a list of JSON texts or was written with Python's `str`."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_json, value))}]"
    if not isinstance(value, str) or value.startswith(("{'", "[{'")):
        whole = parsed_repr(value)
        return json.dumps(whole, default=str, skipkeys=True) if whole else str(value).replace("'", '"')
    return value


def _without_applications_own(text: str) -> str:
    """Drops schemas and arguments, in which any name may occur. Quotes within a text are escaped, and never match."""
    kept, start = [], 0
    while found := _APPLICATIONS_OWN.search(text, start):
        kept.append(text[start : found.end()])
        try:
            start = _skip_json(text, found.end())[1]
        except (ValueError, RecursionError):  # the text ends within it
            start = len(text)
    return "".join([*kept, text[start:]])


def _is_cut(value: Any, *, was_parsed: bool = False) -> bool:
    if not isinstance(value, str):
        return False
    is_closed = value.rstrip().endswith(("}", "]"))
    if (is_closed and was_parsed) or not _OPENS_A_STRUCTURE.match(value):
        return False
    return not is_closed or parsed_repr(value) is None
