"""What makes two error messages one reason: the same words and the same codes, whatever their ids and amounts."""

import re
from functools import lru_cache

from spanledger.ledger.diagnosis import UNIT, codes_in

_QUOTED = re.compile(r"""(?<!\w)(['"`])([^'"`\n]{1,4096})\1(?!\w)""")
_PATH = re.compile(r"(?:[^\s/\\]+ ){0,2}[^\s/\\]*[/\\].*|(?:\S+ ){0,4}\S*\.\w{1,10}")
_PROSE = re.compile(r"[,:.] ")
_FILE_OF_OS_ERROR = re.compile(r"(\[(?:Errno|WinError) \d+\][^:'\"]{1,200}: )['\"].*")
_WORD = re.compile(r"""[^\s'"`,;()\[\]{}=]+""")
_VARIABLE = re.compile(
    r"[\d/\\]|\w\.[A-Za-z]{1,5}[.:]?$|^(req|msg|call|toolu|chatcmpl|run)[_-]\w{6}|^[a-f]{8,}$"
    r"|^[a-z]+[_-](?=[a-z]*[A-Z])[A-Za-z]{12,}[.:]?$"
)
_AMOUNT = re.compile(rf"# {UNIT}\.?")
_COUNTED = re.compile(r"(?<=# )[a-z]+(?: [a-z]+)?")
_PLURAL = re.compile(r"(?:ies|y|e?s|e)\b")
_RUN_OF_PLACEHOLDERS = re.compile(r"#(?:[, ]+#)+")


@lru_cache(maxsize=1024)
def pattern_of(message: str) -> str:
    """The message with its numbers, ids and paths blanked out, followed by its status and exit codes."""
    blanked = _QUOTED.sub(_unless_a_path, _FILE_OF_OS_ERROR.sub(r"\1#", message))
    blanked = _WORD.sub(lambda word: "#" if _VARIABLE.search(word[0]) else word[0], blanked)
    blanked = _AMOUNT.sub("#", re.sub(r"""(['"`])#\1""", "#", blanked))
    blanked = _COUNTED.sub(lambda nouns: _PLURAL.sub("", nouns[0]), _RUN_OF_PLACEHOLDERS.sub("#", blanked))
    codes = dict.fromkeys(codes_in(message).values())
    return "\n".join((blanked, *codes))


def _unless_a_path(quoted: re.Match[str]) -> str:
    """A path may hold spaces, but providers also quote whole sentences that end in a link."""
    return "#" if _PATH.fullmatch(quoted[2]) and not _PROSE.search(quoted[2]) else quoted[0]
