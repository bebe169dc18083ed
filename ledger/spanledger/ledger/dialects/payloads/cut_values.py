"""JSON that a limit on the length of attributes has cut off, and whether billed figures may have gone with it."""

import re
from typing import Any

from spanledger.ledger.dialects.values import parsed_repr
from spanledger.ledger.facts import CutValue
from spanledger.ledger.spans import Attributes

_OPENS_A_STRUCTURE = re.compile(r"""\s*(\[\s*)*\{\s*['"]""")
_SETTINGS = re.compile(r"(parameters|invocation_params|tool[._]definitions|\.tools)$")
_TOOLS = re.compile(r"\.tools\.\d")
_CHAT_COMPLETION = re.compile(r'"(chat\.completion|chatcmpl-)')
# How requests and answers name the tools that a provider runs, extra passes, and terms with a price of their own.
_BILLED_BESIDE_TOKENS = re.compile(
    r"""(type|kind|id)\\?['"]: ?\\?['"]"""
    r"(web_search|file_search|x_search|code_(interpreter|execution)|image_generation|advisor|compact|server_tool"
    r"|builtin|srvtoolu_|ws_|fs_|ci_|ig_|(openai|anthropic|google|xai)\.\w*(search|code))"
    r"|(google_?[sS]earch|google_?[mM]aps|grounding_?[mM]etadata|web_search_options|server_tool_use|iterations)"
    r"""\\?['"]: ?[\[{]"""
    r"""|(providerExecuted|builtin)\\?['"]: ?true"""
    r"""|(service_?[tT]ier|speed|inference_geo)\\?['"]: ?\\?['"](flex|priority|batch|(ultra)?fast|us)"""
)


def cut_keys(attributes: Attributes, keys: tuple[str, ...], *, was_parsed: bool = False) -> list[str]:
    """Returns those keys whose JSON is cut off. With `was_parsed`, only its end is looked at, to save time."""
    return [key for key in keys if key in attributes and _is_cut(attributes[key], was_parsed=was_parsed)]


def cut_value(key: str, attributes: Attributes, response_id: str | None, *, has_usage: bool) -> CutValue | None:
    """Returns what a response or an answer may have lost, or None if its call bills only tokens.

    Without `has_usage` the value is only the answer's message, and a request with no settings had no tools.
    """
    value = attributes[key]
    settings = [one for name, one in attributes.items() if _SETTINGS.search(name)]
    tools = [one for name, one in attributes.items() if _TOOLS.search(name)]
    if any(_BILLED_BESIDE_TOKENS.search(str(one)) for one in (value, *settings, *tools)):
        return CutValue(key, shows_charges=True)
    if _CHAT_COMPLETION.search(f'"{response_id} {value}'):
        return None
    return CutValue(key) if any(map(_is_cut, settings)) or (has_usage and not settings) else None


def _is_cut(value: Any, *, was_parsed: bool = False) -> bool:
    if not isinstance(value, str) or not _OPENS_A_STRUCTURE.match(value):
        return False
    return not value.rstrip().endswith(("}", "]")) or (not was_parsed and parsed_repr(value) is None)
