"""What a line item of OpenAI's costs stands for. It has no documented grammar; accounts show these forms:

gpt-5-mini-2025-08-07, cached input
priority | gpt-realtime audio, output, long context
text-embedding-3-small
web search tool calls
"""

import re
from functools import lru_cache
from typing import NamedTuple

from spanledger.ledger.reconciling.lines import Charge, TokenKind, token_kind_in

_NOT_A_MODELS: tuple[tuple[re.Pattern[str], Charge], ...] = (
    (re.compile(r"web search"), "web_search"),
    (re.compile(r"file search.*\bcalls?\b"), "file_search"),
    (re.compile(r"code interpreter|\bcontainers?\b|hosted shell"), "code_execution"),
    (re.compile(r"storage|vector store|file search|\btraining\b|scale tier|capacity|subscription|\btax"), "untraced"),
)
_MODALITY = re.compile(r" (text|audio|image|video)$")
_MODEL = re.compile(r"\S+|(gpt|dall|whisper|tts|sora|o\d)\b.*")


class Item(NamedTuple):
    charge: Charge
    model: str | None = None
    token_kind: TokenKind | None = None
    tier: str | None = None


@lru_cache(maxsize=4096)
def read_item(line_item: str | None, model: str | None, token_type: str | None) -> Item:
    """`model` and `token_type` are the API's own reading, where it gives one."""
    if not line_item:
        return Item("model", model, token_kind_in(token_type))
    tier, _, rest = line_item.rpartition("|")
    name, _, details = (part.strip() for part in rest.partition(","))
    is_fine_tune = name.startswith("ft:")  # its owner chose a part of its name
    words = (details if is_fine_tune else line_item).lower().replace("_", " ")
    if charge := next((charge for pattern, charge in _NOT_A_MODELS if pattern.search(words)), None):
        return Item(charge)
    name = _MODALITY.sub("", name)
    kind = token_kind_in(token_type or details) or ("input" if "embedding" in name else None)
    if not (model or (kind and name) or _MODEL.fullmatch(name.lower())):
        return Item("unknown")
    return Item("model", model or name, kind, tier.strip().lower().removesuffix(" api") or None)
