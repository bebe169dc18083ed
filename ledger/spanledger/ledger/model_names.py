"""Taking a model's name apart, and telling whether two names stand for one model.

`us.anthropic.claude-sonnet-4-5-20250929-v1:0`, `claude-sonnet-4-5@20250929`, `anthropic/claude-sonnet-4.5` and
`Claude Sonnet 4.5` are one model. They need not have one price, so a price is looked up by the name as it is spelt.
"""

import re
from functools import lru_cache
from typing import NamedTuple

_DATE = re.compile(
    r"[-@](?P<year>20\d\d)?(?P<dash>(?(year)-?))(?P<month>0[1-9]|1[0-2])(?P=dash)(?P<day>[0-3]\d)(?![\w.])"
)
# Once the punctuation is all dashes, `-05-20` is a date too. Bedrock and Vertex add a revision that the date implies.
_SNAPSHOT = re.compile(r"(?:(?<=sonnet)-v\d)?-(?:20\d\d-?)?(0[1-9]|1[0-2])-?([0-2]\d|3[01])(?:-v\d)?$")
_SELLER = re.compile(r"^(?:anthropic|azure|bedrock|cerebras|google|groq|ollama|openai)[a-z_-]*:")
# Bedrock's prefixes. In `deepseek.r1` the maker is part of the name.
_REGION_AND_MAKER = re.compile(r"^(?:[a-z-]+\.)+(?=[a-z])(?!ft-|[rv]\d)")
_BEDROCK_REVISION = re.compile(r"(?:-1|(?<=-v[1-9])):\d(?::\w+)?$")
_FINE_TUNE = re.compile(r"ft[:-](?P<base>[^:]+)|.*[.:]ft[-:]")
_PUNCTUATION = re.compile(r"[\s._@()-]+")
_DASH_BEFORE_VERSION = re.compile(r"(?<=[a-z])-(?=\d)")
_CLAUDE = re.compile(r"claude-(?:([a-z]+)-(\d(?:-\d)?)|(\d(?:-\d)?)-([a-z]+))(-.*)?")
_SHORT_NAMES = {"whisper": "whisper-1", "tts": "tts-1", "tts-hd": "tts-1-hd"}
_WAYS_TO_SERVE = {"batch", "beta", "exacto", "extended", "floor", "free", "latest", "nitro", "online", "thinking"}


class ModelName(NamedTuple):
    identity: str
    """A key that is the same for all spellings and all snapshots of a model."""
    family: str
    """The name by which a bill tells models apart. The fine-tunes of one base share a family, other than the base's."""
    snapshot: str | None
    """The month and day of the date in the name, as `MMDD`."""
    is_fine_tune: bool
    routes: tuple[tuple[str | None, str], ...]
    """The name as given, then without each routing prefix in turn, with the prefix that was last removed."""
    undated: str
    """The given name without its date, wherever that stands. Reports show this as `model_family`."""
    alias: str
    """The given name without a final full date. A short date stays, since `gpt-4-0314` has a price of its own."""

    @property
    def spellings(self) -> list[str]:
        """The names under which a price may be given for this one, the fullest first."""
        return [one for _, name in self.routes for one in (name, model_name(name).alias)]


@lru_cache(maxsize=8192)
def model_name(given: str) -> ModelName:
    routes: list[tuple[str | None, str]] = [(None, given)]
    while "/" in routes[-1][1]:
        prefix, _, rest = routes[-1][1].partition("/")
        routes.append((prefix, rest))
    bare = routes[-1][1].strip().lower()
    for decoration in (_SELLER, _REGION_AND_MAKER, _BEDROCK_REVISION):
        bare = decoration.sub("", bare)
    name, *tags = bare.split(":")
    fine_tune = _FINE_TUNE.match(bare)
    if fine_tune and fine_tune["base"]:
        name = f"ft-{fine_tune['base']}"
    family, snapshot = _family_and_snapshot(name)
    # Any other tag, such as the size in Ollama's `qwen3:8b`, makes another model.
    identity = _DASH_BEFORE_VERSION.sub("", "-".join([family, *(tag for tag in tags if tag not in _WAYS_TO_SERVE)]))
    alias = _DATE.sub(lambda date: "" if date["year"] and date.end() == len(given) else date[0], given)
    return ModelName(identity, family, snapshot, bool(fine_tune), tuple(routes), _DATE.sub("", given) or given, alias)


def _family_and_snapshot(name: str) -> tuple[str, str | None]:
    name, snapshot = _PUNCTUATION.sub("-", name).strip("-").removesuffix("-latest").removesuffix("-v1"), None
    if found := _SNAPSHOT.search(name):
        name, snapshot = name[: found.start()], found[1] + found[2]
    if found := _CLAUDE.fullmatch(name):
        name = f"claude-{found[1] or found[4]}-{(found[2] or found[3]).removesuffix('-0')}{found[5] or ''}"
    return _SHORT_NAMES.get(name, name), snapshot


def are_one_model(one: str, other: str) -> bool:
    """True if the names are one model's. An undated name matches any snapshot, but two snapshots are two models."""
    first, second = model_name(one), model_name(other)
    return first.identity == second.identity and len({first.snapshot, second.snapshot} - {None}) < 2


@lru_cache(maxsize=1024)
def identities_of(*names: str | None) -> frozenset[str]:
    return frozenset(model_name(name).identity for name in names if name)
