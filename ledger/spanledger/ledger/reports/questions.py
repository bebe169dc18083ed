"""Turns dimensions and filters, as users type them, into a checked `Question`, and points out typing mistakes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import partial
from typing import get_args

from spanledger.ledger.errors import BadInput
from spanledger.ledger.model_names import are_one_model, model_name
from spanledger.ledger.models import Dimensions, TaskStatus
from spanledger.ledger.payers import TAG_PREFIX
from spanledger.ledger.reports.parameters import Period, period_range, to_ns
from spanledger.ledger.store import DIMENSIONS, MODEL_NAMES, PERIODS, Filter, GroupKey, Question, Snapshot, TimeRange
from spanledger.ledger.text import free_text, label, without_stray_spaces

MAX_DIMENSIONS = 8
MAX_FILTERS = 500
MAX_NAMES = 24  # each tag is a join
TAGS_LISTED = 100
VALUES_LISTED = 50
_CANDIDATES = 2_000  # the tags or values among which the nearest is sought
_ALL_TIME = Period()

OneOrMore = str | Sequence[str] | None


def parse_question(
    snapshot: Snapshot,
    *,
    group_by: OneOrMore = None,
    where: OneOrMore = None,
    period: Period = _ALL_TIME,
    run_id: str | None = None,
    exact: bool = False,
) -> Question:
    """With `exact`, white space around a filter's value is never taken for a slip."""
    names, terms = listed(group_by), listed(where)
    if len(names) > MAX_DIMENSIONS or len(terms) > MAX_FILTERS:
        raise BadInput(f"A question can have {MAX_DIMENSIONS} dimensions and {MAX_FILTERS} filters at most.")
    dimensions = tuple(dict.fromkeys(_grouping(snapshot, name) for name in names))
    since_ns, until_ns = (to_ns(edge) if edge else None for edge in (period.since, period.end))
    filters, window = _filters(snapshot, terms, TimeRange(since_ns, until_ns, run_id), exact=exact)
    question = Question(dimensions, filters, window, _aliases(snapshot, filters))
    if len(question.names) > MAX_NAMES:
        raise BadInput(f"A question can name {MAX_NAMES} different dimensions and tags at most.")
    return question


def _aliases(snapshot: Snapshot, filters: tuple[Filter, ...]) -> frozenset[GroupKey]:
    """A call that got no answer is known only by the name that it asked for, which may stand for any snapshot."""
    of_names = [one for one in filters if one.dimension in MODEL_NAMES]
    if not any(one.allowed for one in of_names):
        return frozenset()
    known = {str(one.keys[0]): one.sums for one in snapshot.usage.groups(Question(("model",))) if one.keys[0]}
    admitted = {
        name
        for name in (*known, *(str(name) for one in of_names for name in one.allowed if name))
        if all(one.admits(name if one.dimension == "model" else model_name(name).undated) for one in of_names)
    }
    dated = [name for name in admitted if model_name(name).snapshot]
    left_out = known.keys() - admitted - {name for one in of_names for name in one.excluded}
    undated = (name for name in left_out if known[name].gaps() and not model_name(name).snapshot)
    return frozenset(name for name in undated if any(are_one_model(name, other) for other in dated))


def typo_hints(snapshot: Snapshot, question: Question, *, suggest: bool = True) -> list[str]:
    """A sentence for each tag or value that the question names and the ledger lacks. `suggest` adds near values."""
    lacking = [
        name for name in sorted(question.names) if name.startswith(TAG_PREFIX) and not snapshot.dimensions.has_any(name)
    ]
    known = snapshot.dimensions.tags(_CANDIDATES) if lacking else []
    hints = [f"No task has the tag {name[len(TAG_PREFIX) :]!r}.{_nearest_dimension(name, known)}" for name in lacking]
    for one in question.filters:
        if one.dimension in (*PERIODS, "status", *lacking):
            continue
        named = {str(value) for value in one.allowed | one.excluded if value is not None}
        if absent := sorted(named - snapshot.dimensions.existing_values(one.dimension, named)):
            values = snapshot.dimensions.values(one.dimension, _CANDIDATES)[0] if suggest else []
            hints += [f"Nothing has {one.dimension}={value}.{_did_you_mean(value, values)}" for value in absent[:5]]
    if count := snapshot.dimensions.tasks_of_earlier_format(question):
        hints.append(
            f"An earlier release left {count:,} of these tasks without tiers and tools. Run `spanledger rebuild`."
        )
    return hints


def listed(terms: OneOrMore, what: str = "Dimensions and filters", example: str = "status=failed") -> list[str]:
    given = [] if terms is None else [terms] if isinstance(terms, str) else terms
    if not isinstance(given, list | tuple) or not all(isinstance(term, str) for term in given):
        raise BadInput(f"{what} are a string or a list of strings, as in {example!r}, not {terms!r}.")
    return list(given)


def _grouping(snapshot: Snapshot, name: str) -> str:
    """Checks a dimension to group by. `tag:a,model` is a list typed as one name, unless there is such a tag."""
    if "," in name and not (
        name.startswith(TAG_PREFIX) and snapshot.dimensions.has_any(parse_dimension(snapshot, name))
    ):
        raise BadInput(f"There is no dimension {name!r}. To group by several, give each one separately.")
    return parse_dimension(snapshot, name)


def parse_dimension(snapshot: Snapshot | None, name: str, choices: Sequence[str] = DIMENSIONS) -> str:
    if name.strip() in choices:
        return name.strip()
    if name.startswith(TAG_PREFIX) and (tag := label(name[len(TAG_PREFIX) :])):
        return f"{TAG_PREFIX}{tag}"
    nearest = _nearest_dimension(name, snapshot.dimensions.tags(_CANDIDATES) if snapshot else [], choices)
    problem = f"{name.strip()} cannot be used here" if name.strip() in DIMENSIONS else f"There is no dimension {name!r}"
    raise BadInput(f"{problem}.{nearest} Choose from {', '.join(choices)} or tag:NAME.")


def split_filter(term: str) -> tuple[str, bool, str | None]:
    """A filter's name, whether it excludes, and its value."""
    name, equals, text = term.partition("=")
    if not equals:
        raise BadInput(f"A filter looks like status=failed or tag:env!=test, not {term!r}.")
    dimension = name.removesuffix("!").strip()
    as_stored = free_text if dimension == "subject" else label
    return dimension, name.endswith("!"), as_stored(text.lstrip() if name.endswith((" ", " !")) else text)


def _filters(
    snapshot: Snapshot, terms: list[str], window: TimeRange, *, exact: bool
) -> tuple[tuple[Filter, ...], TimeRange]:
    """The filters that `terms` spell, and the window narrowed to the periods that they allow."""
    values: dict[str, tuple[set[GroupKey], set[GroupKey]]] = defaultdict(lambda: (set(), set()))
    ranges: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for term in terms:
        value: GroupKey
        name, excludes, value = split_filter(term)
        dimension, text = parse_dimension(snapshot, name), term.partition("=")[2]
        if dimension in PERIODS:
            value, _ = period = period_range(dimension, text)
            ranges[dimension] += [] if excludes else [period]
        elif dimension == "status" and value not in (statuses := get_args(TaskStatus)):
            raise BadInput(
                f"There is no status {text!r}.{_did_you_mean(text, statuses)} Choose from {', '.join(statuses)}."
            )
        elif value and not exact:
            value = without_stray_spaces(value, partial(_has_value, snapshot, dimension))
        values[dimension][excludes].add(value)
    for periods in filter(None, ranges.values()):
        since_ns, until_ns = min(periods)[0], max(periods)[1]
        until_ns = until_ns if window.until_ns is None else min(until_ns, window.until_ns)
        window = TimeRange(max(since_ns, window.since_ns or 0), until_ns, window.run_id)
    return tuple(Filter(name, *map(frozenset, both)) for name, both in values.items()), window


def _has_value(snapshot: Snapshot, dimension: str, value: str) -> bool:
    return bool(snapshot.dimensions.existing_values(dimension, {value}))


def _nearest_dimension(name: str, tags: list[str], choices: Sequence[str] = DIMENSIONS) -> str:
    """Suggests a dimension or a tag. A tag typed without its prefix, or a dimension typed with one, is near too."""
    by_bare_name = {one.removeprefix(TAG_PREFIX).lower(): one for one in (*choices, *reversed(tags))}
    found = get_close_matches(name.removeprefix(TAG_PREFIX).lower()[:200], by_bare_name, n=1)
    return f" Did you mean {by_bare_name[found[0]]}?" if found else ""


def _did_you_mean(text: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    found = get_close_matches(text.lower()[:200], by_lower_case, n=1)
    return f" Did you mean {by_lower_case[found[0]]!r}?" if found else ""


def dimension_list(snapshot: Snapshot) -> Dimensions:
    items = []
    for name in (*DIMENSIONS, *snapshot.dimensions.tags(TAGS_LISTED)):
        values, count = ([], None) if name in PERIODS else snapshot.dimensions.values(name, VALUES_LISTED)
        items.append({"name": name, "values": values, "value_count": count})
    return Dimensions.model_validate({"items": items})
