"""Whose work a coding agent's spans and log records are: the developer, the team and the repository."""

from functools import lru_cache
from urllib.parse import unquote

from spanledger.ledger.dialects.producers.registry import agent_logs_of
from spanledger.ledger.dialects.values import first_of
from spanledger.ledger.facts import Labels, Tags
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


@lru_cache(maxsize=1024)
def is_coding_agent(scope: str, service: str | None) -> bool:
    """True for the agents whose logs are read, and for two that send only spans."""
    return agent_logs_of(scope) is not None or scope == "github.copilot" or service == "opencode"


def developer_labels(span: SpanData, *, decodes_resource: bool) -> Labels:
    """Returns labels that hold where the application names none. What an admin has set goes before the agent's own."""
    resource, declared = span.resource, dict(span.origin.tags)

    def given(keys: tuple[str, ...]) -> str | None:
        value = label(first_of(resource, keys))
        return label(unquote(value)) if value and decodes_resource else value

    values = ((tag, given(keys)) for tag, keys in _TAG_KEYS.items() if tag not in declared)
    tags: Tags = tuple((tag, masked_name(value)) for tag, value in values if value)
    user = given(_USER_IN_RESOURCE) or label(first_of(span.attributes, _USER_IN_ATTRIBUTES))
    return Labels(tags=tags, user=user)
