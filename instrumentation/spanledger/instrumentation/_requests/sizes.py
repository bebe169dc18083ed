"""The size of a text or a message, as a few counts from which its tokens can be estimated without a tokenizer."""

from collections.abc import Iterable
from string import ascii_letters, digits
from typing import Any, NamedTuple

import msgspec

from spanledger.ledger.dialects.values import dig

_SPACE, _LETTER, _DIGIT, _MARK, _CONTROL = 0, 1, 2, 4, 8
_CLASS_OF = {
    **dict.fromkeys(range(32), _CONTROL),
    **dict.fromkeys((*ascii_letters.encode(), *range(128, 256)), _LETTER),
    **dict.fromkeys(digits.encode(), _DIGIT),
    ord(" "): _SPACE,
}
_CLASSES = bytes(_CLASS_OF.get(byte, _MARK) for byte in range(256))
_MAX_READ_CHARS = 256 * 1024

_NEVER_READ = frozenset(
    (
        *("role", "type", "status", "id", "call_id", "tool_call_id", "tool_use_id", "toolUseId", "cache_control"),
        *("cachePoint", "signature", "thoughtSignature", "thought_signature", "encrypted_content", "redactedContent"),
    )
)
"""The fields of a message that the model does not read as text."""
_READ_AS_JSON = frozenset(("input", "args", "arguments", "response", "json"))
_IMAGES = frozenset(("image", "image_url", "input_image", "computer_screenshot", "image_generation_call"))
_OTHER_MEDIA = frozenset(("audio", "input_audio", "video", "video_url", "file", "input_file", "document"))
_HELD_BY_THE_SELLER = frozenset(("item_reference", "compaction", "web_search_result"))
_GEMINI_MEDIA = frozenset(("inlineData", "inline_data", "fileData", "file_data"))


class Size(NamedTuple):
    runs: float = 0
    """The runs of letters, of digits, of marks and of line breaks. Tokenizers cut text where these meet."""
    chars: float = 0
    digits: float = 0
    marks: float = 0
    indents: float = 0
    """The spaces that come in pairs, which some tokenizers count one by one."""
    extra_bytes: float = 0
    """The bytes that UTF-8 takes beyond one for each character."""
    messages: int = 0
    images: int = 0
    unmeasured: int = 0
    """The sounds, documents and references to stored content, whose tokens nothing in the request tells."""


def total_size(sizes: Iterable[Size]) -> Size:
    return Size(*[sum(counts) for counts in zip(*list(sizes), strict=True)])


def size_of_text(text: str) -> Size:
    """The start of a very long text stands for all of it."""
    read = text[:_MAX_READ_CHARS]
    classes = read.encode(errors="replace").translate(_CLASSES)
    # Each class is one bit, so a run begins where a byte has a bit that the byte before it lacks.
    bits = int.from_bytes(classes, "little")
    runs = (bits & ~(bits << 8)).bit_count()
    counts = (
        runs,
        len(read),
        classes.count(_DIGIT),
        classes.count(_MARK),
        2 * read.count("  "),
        len(classes) - len(read),
    )
    return Size(*(counts if len(read) == len(text) else [one * len(text) / len(read) for one in counts]))


def size_of_message(message: Any) -> Size:
    """Measures a message in any seller's form. Pictures count by number, and their bytes are not read."""
    texts, images, unmeasured, pending = [], 0, 0, [message]
    while pending:
        if isinstance(value := pending.pop(), str):
            texts.append(value)
        elif isinstance(value, list):
            pending += value
        elif type(value) is int:  # a token, as embeddings may be given
            texts.append("a")
        elif isinstance(value, dict):
            if media := media_in(value):
                images, unmeasured = images + (media in _IMAGES), unmeasured + (media not in _IMAGES)
                continue
            for name, field in value.items():
                if name == "images" and isinstance(field, list):  # Ollama's
                    images += len(field)
                elif name in _READ_AS_JSON and not isinstance(field, str):
                    texts.append(msgspec.json.encode(field).decode())
                elif name not in _NEVER_READ and value.get("type") != "redacted_thinking":
                    pending.append(field)
    return size_of_text(" ".join(texts))._replace(messages=1, images=images, unmeasured=unmeasured)


def media_in(part: dict[str, Any]) -> str | None:
    """The kind of a part that is no text. Bedrock and Gemini name it by the part's key, and the others by its type."""
    kind = part.get("type") or next(iter(part), None)
    if found := _GEMINI_MEDIA.intersection(part):
        media_type = dig(part, key := min(found), "mimeType") or dig(part, key, "mime_type")
        return "image" if str(media_type).startswith("image/") else "file"
    if not isinstance(kind, str) or dig(part, "source", "type") in ("text", "content"):
        return None
    return kind if kind in _IMAGES or kind in _OTHER_MEDIA or kind in _HELD_BY_THE_SELLER else None
