"""Making users' text fit to store in both databases, and hashing it."""

import re
from collections.abc import Callable
from hashlib import blake2b

from xxhash import xxh3_64_intdigest

MAX_LABEL_CHARS = 512  # labels are indexed, and PostgreSQL limits an index entry to about 2,700 bytes
MAX_NOTE_CHARS = 8_000
PREVIEW_CHARS = 2_000

_LONGEST_PLACEHOLDER = 64
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# A word for nothing, zeros or no text at all, perhaps in brackets or behind the usual prefix of an id.
_NO_ID = re.compile(
    r"(?:(?:chatcmpl|cmpl|msg|resp|gen)[-_])?[\W_]*"
    r"(?:none|null|nil|undefined|unknown|nan|n/?a|empty|missing|unset|redacted|object object"
    r"|no[t_ -]*(?:id|value|given|set|available|provided)|0{8}[0-]*)?[\W_]*|0",
    re.IGNORECASE,
)


def storable(text: str) -> str:
    """Replace NUL, which PostgreSQL refuses, and lone surrogates, which UTF-8 cannot hold."""
    if text.isascii() and "\0" not in text:
        return text
    return _UNSTORABLE.sub("\ufffd", text)


def label(value: object) -> str | None:
    """Returns a name or an id fit to store. An overlong one ends in a hash, so that distinct ones stay distinct."""
    if value is None:
        return None
    if not isinstance(value, str):
        return str(value) if isinstance(value, (int, float)) else None
    if len(value) > MAX_LABEL_CHARS:
        value = f"{value[: MAX_LABEL_CHARS - 17]}~{hex_digest(value)[:16]}"
    return (value if value.isascii() and "\0" not in value else storable(value)) or None


def without_stray_spaces(given: str, exists: Callable[[str], bool]) -> str:
    """Strips a pasted id only if that finds it, since an id may really begin or end with white space."""
    bare = given.strip()
    return bare if bare != given and not exists(given) and exists(bare) else given


def real_id(given: str | None) -> str | None:
    """Returns None for a missing id that a producer wrote as text, such as "null". Stored facts keep such text."""
    return None if given is None or (len(given) <= _LONGEST_PLACEHOLDER and _NO_ID.fullmatch(given)) else given


def free_text(value: object) -> str | None:
    """Returns free text, such as a path or an error message, cut short and fit to store."""
    return storable(value[:MAX_NOTE_CHARS]) or None if isinstance(value, str) else label(value)


def hex_digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def int_digest(text: str) -> int:
    """A positive hash that fits a signed 64-bit column."""
    return xxh3_64_intdigest(text.encode("utf-8", "surrogatepass")) >> 1


def version_numbers(version: str | None) -> list[int]:
    """Returns the numbers in a package's version, by which versions can be put in order."""
    return [int(number) for number in re.findall(r"\d{1,9}", version or "")]
