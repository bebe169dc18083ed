"""Masking keys, tokens and passwords, which are known by their form or by the name before them."""

import re
from functools import cache, lru_cache
from typing import Any

from ahocorasick_rs import BytesAhoCorasick, Implementation

from spanledger.ledger.text import hex_digest

_MASK = "***"

_PASSWORDS = ("password", "passwd", "passphrase", "pwd")
_KINDS_OF_KEY = ("api", "access", "account", "auth", "client", "license", "private", "secret", "subscription")
_NAMES = (
    *_PASSWORDS,
    *("secret", "token", "credential", "credentials", "signature", "secret_key_base"),
    *(f"{kind}{between}key" for kind in _KINDS_OF_KEY for between in ("", "_", "-", " ")),
)
_KEY_PREFIXES = ("sk-", "xai-", "pplx-", "nvapi-", "tvly-", "glpat-", "xoxa-", "xoxb-", "xoxp-", "aiza", "ya29.")
_SNAKE_CASE_PREFIXES = (
    *("sk_", "rk_live_", "gsk_", "hf_", "r8_", "lsv2_", "whsec_"),
    *("ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "npm_"),
)

_BARE = r"""[^\s"'`\\&,;<>(){}\[\]]"""
_LOOKS_RANDOM = (
    rf"(?=(?={_BARE}{{0,64}}\d){_BARE}{{0,64}}[a-z]|(?-i:(?:[A-Z]{{0,2}}[a-z]{{1,3}}(?=[A-Z])){{3}})|[a-z-]{{16}})"
)
_STARTS_A_WORD = r"(?:(?<![a-z\d_-])|(?<=\\[nt]))"
# As in `"name": `, `**Name:** `, `os.environ["NAME"] = `, `name: str = ` and `name is `.
_IS_GIVEN_AS = r"""\\?["'\]*]{0,2}(?:(?:: \w{1,20})?[ \t]{0,40}:?=>?| ?[:\uff1a]| is:?| provided:)\*{0,2}[ \t]{0,40}"""
_QUOTED = r"""b?\\?(?:"(?![\s+,)])((?:[^"\\\n]|\\[^"]){1,4096})|'(?![\s+,)])((?:[^'\\\n]|\\.){1,4096}))"""
_IS_NO_CODE = (
    r"(?!=|none\b|null\b|true\b|false\b|https?://|(?:[a-z_]{1,64}|\w{1,64}\.[\w.]{1,64})[,()\[]"
    r"|[\w.]{0,64}KEYWORD(?!\w))"
)
_VALUE = rf"((?:{_BARE}|[(\[]{_BARE}{{0,8}}[)\]](?={_BARE})){{1,4096}})"

# Each rule has the keywords that a credential begins with, and a pattern to try where one is found. `KEYWORD` in the
# pattern stands for that keyword. The last group that matched is the secret.
_RULES = (
    (_NAMES, rf"KEYWORD{_IS_GIVEN_AS}(?:{_QUOTED}|`?{_IS_NO_CODE}{_LOOKS_RANDOM}(?={_BARE}{{4}}){_VALUE})"),
    (_NAMES, rf"KEYWORD={_IS_NO_CODE}{_VALUE}|KEYWORD>(?!\s*<)([^<\n]{{1,4096}})</"),
    (("_key", "_pass"), rf"(?-i:_KEY|_PASS)=[\"']?{_LOOKS_RANDOM}({_BARE}{{8,4096}})"),
    ((" -u ", " --user "), rf"KEYWORD[\"']?[\w.@-]{{1,100}}:(?!\d+\b|/)({_BARE}{{1,4096}})"),
    (("hooks.slack.com/services/",), r"KEYWORD([\w/]+)"),
    (_NAMES, rf"(?<=--)KEYWORD (?![-<$])({_BARE}+)"),
    (_PASSWORDS, rf"KEYWORD: {_IS_NO_CODE}(?!\w*(?:str|string|field|input)\b)({_BARE}{{6,4096}}+)(?! \w)"),
    (("?key=", "&key=", "?sig=", "&sig=", "?auth=", "&auth="), rf"KEYWORD({_BARE}{{1,4096}})"),
    (("://",), r"""KEYWORD(?:[^\s/:"']{0,200}:(?!\d+[/?#])([^\s"]{1,300}?)|([\w-]{20,300}))@(?![^\s/"]{0,300}@)"""),
    (("bearer ",), rf"KEYWORD{_LOOKS_RANDOM}([\w.~+/-]{{6,}}=*)"),
    (
        ("authorization",),
        rf"""KEYWORD{_IS_GIVEN_AS}\\?["']?"""
        rf"(?:(?:basic|bearer|token|apikey) |(?:[a-z-]{{3,10}} )?{_LOOKS_RANDOM})({_BARE}+)",
    ),
    (("cookie",), r"""KEYWORD["']?: ?["']?(?=[\w.-]{1,64}=)([^\n"'\\]+)"""),
    (_KEY_PREFIXES, rf"{_STARTS_A_WORD}KEYWORD{_LOOKS_RANDOM}([\w-]{{12,}})"),
    (_SNAKE_CASE_PREFIXES, rf"{_STARTS_A_WORD}KEYWORD(?=\w{{0,30}}?[a-z\d]{{12}})(\w++)(?!\()"),
    (("akia", "asia"), rf"{_STARTS_A_WORD}KEYWORD(?-i:([A-Z\d]{{16}}))\b"),
    (("eyj",), rf"{_STARTS_A_WORD}KEYWORD([\w-]{{8,}}+\.[\w-]{{8,}}+\.[\w-]*)"),
    (("-----begin ",), r"KEYWORD[a-z ]{0,20}private key[a-z ]{0,8}-----((?:[^-]|-(?!----))++)"),
)
_KEYWORDS = [(keyword, pattern) for keywords, pattern in _RULES for keyword in keywords]
# One pass finds all keywords. Searching with the patterns would take longer than all the rest of reading a span.
_SEARCH = BytesAhoCorasick([keyword.encode() for keyword, _ in _KEYWORDS], implementation=Implementation.DFA)


def masked(text: str) -> str:
    """Returns the text with each credential in it replaced by `***`."""
    # Each character becomes one byte. Only these two letters outside ASCII have a lower case within it.
    lower = text.replace("\u0130", "i").replace("\u212a", "k").encode("ascii", "replace").lower()
    if not (keywords := _SEARCH.find_matches_as_indexes(lower, overlapping=True)):
        return text
    pieces, done = [], 0
    for rule, at, _ in sorted(keywords, key=lambda keyword: keyword[1]):
        if at >= done and (found := _pattern(rule).match(text, at)):
            start, end = found.span(found.lastindex or 0)
            if not text.startswith(_MASK, start):
                pieces += [text[done:start], _MASK]
                done = end
    return "".join([*pieces, text[done:]])


@cache
def _pattern(rule: int) -> re.Pattern[str]:
    keyword, pattern = _KEYWORDS[rule]
    return re.compile(pattern.replace("KEYWORD", re.escape(keyword)), re.IGNORECASE)


def masked_json(value: Any) -> Any:
    """Masks parsed JSON, such as a tool's arguments. A field with a credential's name is masked whatever its value."""
    if isinstance(value, str):
        return masked(value)
    if isinstance(value, list):
        return list(map(masked_json, value))
    if isinstance(value, dict):
        return {masked(name): _MASK if _is_a_secret(name, item) else masked_json(item) for name, item in value.items()}
    return value


def _is_a_secret(name: str, value: Any) -> bool:
    return type(value) in (str, int) and bool(value) and name.lower().endswith((*_NAMES, "authorization", "cookie"))


@lru_cache(maxsize=1024)
def masked_name(name: str) -> str:
    """Masks a subject or a tag's value. One that held a credential ends in a hash, so that distinct ones stay so."""
    return name if (hidden := masked(name)) == name else f"{hidden}~{hex_digest(name)[:8]}"
