"""Whose work a coding agent's spans and log records are: the developer, the team and the repository."""

from functools import lru_cache
from urllib.parse import unquote

from msgspec.structs import replace

from spanledger.ledger.dialects.producers import codex
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.producers.registry import agent_logs_of
from spanledger.ledger.dialects.values import first_of
from spanledger.ledger.facts import Labels
from spanledger.ledger.privacy.credentials import masked_name
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import label

_USER_IN_RESOURCE = ("user.email", "user.id", "enduser.id", "user.name")
# The last two are random ids of an installation.
_USER_IN_ATTRIBUTES = ("user.email", "user.account_uuid", "user.account_id", "user.id", "installation.id")
_TAG_KEYS = {
    "cost_center": ("cost_center",),
    "department": ("department",),
    "repository": ("repository", "repo", "vcs.repository.name", "vcs.repository.url.full"),
    "team": ("team", "team.name", "team.id"),
}


def with_developer(own: Labels | None, reader: Reader, span: SpanData) -> Labels | None:
    """Adds a coding agent's labels to those that its span declares. Any other span's stay as they are."""
    is_codex = reader.scope == codex.NAME
    if not (is_codex or _is_coding_agent(span.origin.scope, span.origin.service)):
        return own
    own, resource, declared = own or Labels(), span.resource, dict(span.origin.tags)

    def given(keys: tuple[str, ...]) -> str | None:
        value = label(first_of(resource, keys))
        return label(unquote(value)) if value and is_codex else value  # the others have decoded theirs

    values = ((tag, given(keys)) for tag, keys in _TAG_KEYS.items() if tag not in declared)
    tags = {tag: masked_name(value) for tag, value in values if value} | dict(own.tags)
    return replace(
        own,
        # What an admin has set goes before the agent's own.
        user=given(_USER_IN_RESOURCE) or label(first_of(span.attributes, _USER_IN_ATTRIBUTES)),
        tags=tuple(sorted(tags.items())),
        in_subagent=own.in_subagent or reader.in_subagent(span),
        are_defaults=True,
    )


@lru_cache(maxsize=1024)
def _is_coding_agent(scope: str, service: str | None) -> bool:
    """True for the agents whose logs are read, and for two that send only spans."""
    return agent_logs_of(scope) is not None or scope == "github.copilot" or service == "opencode"
