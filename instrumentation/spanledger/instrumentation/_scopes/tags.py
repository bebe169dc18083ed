"""The tags and the user that blocks hand down to their spans."""

from collections.abc import Mapping

from spanledger.instrumentation._shared.span_attributes import as_label, without_none
from spanledger.ledger import attributes as names
from spanledger.ledger.errors import BadInput
from spanledger.ledger.privacy.credentials import masked_name

MAX_TAGS = 32  # they are put on every span, and a span holds 128 attributes


def tag_attributes(what: str, tags: Mapping[str, object] | None, user: object = None) -> dict[str, str]:
    """`what` is the kind of block, for errors."""
    if tags and not hasattr(tags, "items"):
        raise BadInput(f'A {what}\'s tags are names and values, as in tags={{"team": "search"}}, not {tags!r}.')
    if len(tags or {}) > MAX_TAGS:
        raise BadInput(f"A {what} can have {MAX_TAGS} tags at most.")
    values = {name: masked_name(str(value)) for name, value in (tags or {}).items() if value is not None}
    given = {names.USER_ID: user, **{f"{names.TAG_PREFIX}{name}": value for name, value in values.items()}}
    return without_none({name: as_label(value) for name, value in given.items()})


def check_tags_together(*layers: Mapping[str, str]) -> None:
    """Of the attributes that one span would get from several blocks."""
    count = len({name for layer in layers for name in layer if name.startswith(names.TAG_PREFIX)})
    if count > MAX_TAGS:
        raise BadInput(f"A task, its session and its run can have {MAX_TAGS} tags between them, but have {count}.")


def handed_down(outer: Mapping[str, str], task_labels: Mapping[str, str]) -> dict[str, str]:
    """The labels for tasks nested in this one. The ledger passes on its other tags, so they take up no attributes."""
    return {**outer, **{name: value for name, value in task_labels.items() if name in outer or name == names.USER_ID}}
