"""Whose spend a span is: its tags, its user, its service and its environment, under the names of their dimensions."""

from spanledger.ledger.facts import Labels, Origin

TAG_PREFIX = "tag:"


def payer_of(origin: Origin, labels: Labels) -> dict[str, str | None]:
    tags = {f"{TAG_PREFIX}{name}": value for name, value in origin.tags + labels.tags}
    return {**tags, "user": labels.user, "service": origin.service, "environment": origin.environment}
