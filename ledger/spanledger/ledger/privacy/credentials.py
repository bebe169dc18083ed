"""Masking keys, tokens and passwords, which are known by their form or by the name before them."""

import re
from functools import cache, lru_cache
from typing import Any

from ahocorasick_rs import AhoCorasick

from spanledger.ledger.text import hex_digest, storable

MASK = "***"

_NAMES = (
    *("password", "passwd", "passphrase", "pwd", "secret", "token", "credential", "signature", "authorization"),
    *(
        f"{kind}{between}key"
        for kind in ("api", "access", "account", "auth", "client", "license", "private", "secret", "subscription")
        for between in ("", "_", "-", " ")
    ),
)
_KEY_PREFIXES = (
    *("sk-", "sk_", "rk_live_", "gsk_", "xai-", "pplx-", "hf_", "r8_", "nvapi-", "tvly-", "lsv2_", "whsec_"),
    *("ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-", "xoxb-", "xoxp-", "xapp-", "aiza", "ya29."),
)
_BARE = r"""[^\s"'`\\&,;<>(){}\[\]]"""
_LOOKS_RANDOM = rf"(?={_BARE}{{0,64}}\d|[a-z-]{{16}})"
_STARTS_A_WORD = r"(?:(?<![a-z\d_-])|(?<=\\[nt]))"

# Each rule is what a credential begins with, and a pattern that is tried there on the text in lower case.
# The last group that matched is the secret.
_RULES = (
    # name="value", name=value or name: v4lue. A line of code such as `token = next(words)` is none of these.
    (
        _NAMES,
        r"""CLUE\\?["']? ?(?:[:=] ?b?\\?(?:"((?:[^"\\\n]|\\[^"]){1,4096})|'((?:[^'\\\n]|\\.){1,4096}))"""
        rf"|(?<! )=(?!=)({_BARE}{{1,4096}}+)(?![(\[])"
        rf"|(?:[:=]|is|provided:) ?{_LOOKS_RANDOM}({_BARE}{{6,4096}}+)(?![(\[]))",
    ),
    (("password: ",), rf"CLUE({_BARE}{{6,4096}}+)(?![(\[]| \w)"),
    (("?key=", "&key=", "?sig=", "&sig=", "?auth=", "&auth="), rf"CLUE({_BARE}{{1,4096}})"),
    (("://",), r"""CLUE(?:[^\s/:"']{0,200}:([^\s/"]{1,300})|([\w-]{20,300}))@"""),
    (("bearer ",), rf"CLUE{_LOOKS_RANDOM}([\w.~+/-]{{6,}}=*)"),
    (("authorization",), rf"CLUE: ?(?:basic|bearer|token) ({_BARE}+)"),
    (("cookie",), r"""CLUE["']?: ?["']?(?=[\w.-]{1,64}=)([^\n"'\\]+)"""),
    (_KEY_PREFIXES, rf"{_STARTS_A_WORD}CLUE{_LOOKS_RANDOM}([\w-]{{12,}})"),
    (("akia", "asia"), rf"{_STARTS_A_WORD}CLUE([a-z\d]{{16}})\b"),
    (("eyj",), rf"{_STARTS_A_WORD}CLUE([\w-]{{8,}}+\.[\w-]{{8,}}+\.[\w-]*)"),
    (("-----begin ",), r"CLUE[a-z ]{0,20}private key[a-z ]{0,8}-----((?:[^-]|-(?!----))++)"),
)
_CLUES = [(clue, pattern) for clues, pattern in _RULES for clue in clues]
# One pass finds all clues. Searching with the patterns would take longer than all the rest of reading a span.
_SEARCH = AhoCorasick([clue for clue, _ in _CLUES])


def masked(text: str) -> str:
    lower = storable(text).replace("\u0130", "I").lower()  # the one letter whose lower case is longer
    if not (clues := _SEARCH.find_matches_as_indexes(lower, overlapping=True)):
        return text
    pieces, done = [], 0
    for rule, at, _ in sorted(clues, key=lambda clue: clue[1]):
        if at >= done and (found := _pattern(rule).match(lower, at)):
            start, end = found.span(found.lastindex or 0)
            if not text.startswith(MASK, start):
                pieces += [text[done:start], MASK]
                done = end
    return "".join([*pieces, text[done:]])


@cache
def _pattern(rule: int) -> re.Pattern[str]:
    clue, pattern = _CLUES[rule]
    return re.compile(pattern.replace("CLUE", re.escape(clue)))


def masked_json(value: Any) -> Any:
    """A tool's arguments, or other parsed JSON. A field with a credential's name is masked whatever its value."""
    if isinstance(value, str):
        return masked(value)
    if isinstance(value, list):
        return list(map(masked_json, value))
    if isinstance(value, dict):
        return {masked(name): MASK if _is_a_secret(name, item) else masked_json(item) for name, item in value.items()}
    return value


def _is_a_secret(name: str, value: Any) -> bool:
    return type(value) in (str, int) and bool(value) and name.lower().endswith((*_NAMES, "cookie"))


@lru_cache(maxsize=1024)
def masked_name(name: str) -> str:
    """A subject or a tag's value. One that held a credential ends in a hash, so that distinct ones stay distinct."""
    return name if (hidden := masked(name)) == name else f"{hidden}~{hex_digest(name)[:8]}"
