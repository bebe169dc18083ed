"""Taking text and names out of facts, so that they still settle to the same figures.

A span that is *redacted* has lost its text and its error message. An *erasure* also gives it pseudonyms for names.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from hashlib import blake2b
from typing import overload

from msgspec.structs import replace

from spanledger.ledger.accounting.calls.call import CountedCall
from spanledger.ledger.accounting.spans_of_tasks import FiledSpan, spans_of, with_replays
from spanledger.ledger.accounting.trace import (
    NO_LABELS,
    ROUNDING_NS,
    PlaceInTrace,
    SpanTree,
    run_id_of,
    task_id_of,
    without_repeats,
)
from spanledger.ledger.diagnosis import with_message
from spanledger.ledger.facts import Fact, Labels, MessageRef, ModelCallFact, Origin, StatusReport, Tags

PSEUDONYM_PREFIX, PSEUDONYM_DIGITS = "erased-", 24
KEY_BYTES = 32
_MIN_NAME_CHARS = 3  # a shorter one would be found in other labels by chance

_PSEUDONYM = re.compile(f"{PSEUDONYM_PREFIX}[0-9a-f]{{{PSEUDONYM_DIGITS}}}")
_RANDOM_TASK_ID = re.compile("[0-9a-f]{16}")  # as `task()` makes them
_WORD = re.compile(r"[^\W_]+|[\W_]")
_MAX_WORDS_IN_NAME = 40

SpanKey = tuple[bytes, int]
"""A span's id and its start, which tell it from the others of its trace."""


@dataclass(frozen=True)
class Erasure:
    """What identifies the person who is erased, beyond the labels of the chosen tasks."""

    tags: Container[tuple[str, str]]
    """The tags that the person was found by."""
    ended: Container[str]
    """The ids of sessions and runs that hold no other task. They are renamed in every span."""
    shared: Container[str]
    """The ids of sessions that hold other tasks. They stay, with their metric keys, or counts would change."""

    def is_personal(self, tag: str, value: str, folded_names: Container[str]) -> bool:
        return (tag, value) in self.tags or mentions(value, folded_names)


@dataclass(frozen=True)
class RedactionTargets:
    """The tasks, spans and runs that a redaction applies to."""

    tasks: Mapping[str, bool]
    """Whether each task that has a row is chosen, by its id."""
    holds: Callable[[Fact, PlaceInTrace], bool] = lambda fact, place: False
    """Says whether a span that belongs to no row is chosen."""
    runs: Container[str] = ()
    """The ids of the runs that lose their error message, since it may be that of a chosen task."""
    erasure: Erasure | None = None


class Pseudonyms:
    """Gives equal values equal pseudonyms, and leaves a pseudonym as it is. Without the key, they look random."""

    def __init__(self, key: bytes | None = None) -> None:
        self._key = key or os.urandom(KEY_BYTES)
        self.names: dict[str, str] = {}
        self.numbers: dict[int, int] = {}

    @overload
    def name(self, value: str) -> str: ...
    @overload
    def name(self, value: None) -> None: ...
    def name(self, value: str | None) -> str | None:
        if value is None or is_pseudonym(value):
            return value
        if value not in self.names:
            self.names[value] = PSEUDONYM_PREFIX + self._hash(value, PSEUDONYM_DIGITS // 2).hex()
        return self.names[value]

    def number(self, digest: int) -> int:
        """Returns the pseudonym of a hash, which could confirm a guess. Real hashes are positive, these negative."""
        if digest < 0:
            return digest
        return self.numbers.get(digest) or self.numbers.setdefault(digest, ~int.from_bytes(self._hash(str(digest), 7)))

    def _hash(self, text: str, size: int) -> bytes:
        return blake2b(text.encode(errors="surrogatepass"), key=self._key, digest_size=size).digest()


class Redaction:
    """Redacts the chosen spans of some related traces. `calls` are the calls that those traces hold together."""

    def __init__(
        self, trees: Iterable[SpanTree], calls: Sequence[CountedCall], choice: RedactionTargets, pseudonyms: Pseudonyms
    ) -> None:
        self._choice, self._pseudonyms = choice, pseudonyms
        self._erasure = choice.erasure or Erasure((), (), ())
        self._spans = {tree.trace_id: spans_of(tree) for tree in trees}
        self._own: set[int] = set()
        """The `id()` of each span of a chosen task."""
        self._repeating: set[int] = set()
        """The `id()` of each span of another task that repeats a chosen call. These lose only their text."""
        self._names: dict[str | bytes | tuple[str, str | None], set[str]] = defaultdict(set)
        """The names that can identify the person, by task id, by trace id and by session."""
        self._folded = cache(lambda holder: casefolded(self._names[holder]))
        self.task_ids: dict[str, str] = {}
        """The new id of each task whose id changes."""
        self._reported_as: dict[tuple[str | None, str], str] = {}
        self._choose(calls)
        if choice.erasure:
            self._gather_names()
            self._rename_tasks()
        keyed = [(span.place, span.fact.call_labels) for span in self._all()] + [(c.place, c.labels) for c in calls]
        self._shared_keys = {one.metric_key for place, one in keyed if one and place.session_id in self._erasure.shared}

    def of_trace(self, trace_id: bytes) -> tuple[list[Fact], set[SpanKey]]:
        """Returns the trace's facts as they are to be stored, and the keys of those that are now redacted."""
        spans = self._spans[trace_id]
        redacted = {span_id for span_id, span in spans.items() if id(span.fact) in self._own}
        repeats_error = self._ancestors_that_repeat_errors(spans, redacted)
        if redacted:  # spans around the task, such as a web request's, are redacted too, since no row stands for them
            redacted |= {span_id for span_id, span in spans.items() if self._surrounds(span)}
        facts = []
        for span_id, span in spans.items():
            fact = replace(span.fact, span_id=span_id[:8], parent_id=span.fact.parent_id[:8])
            if span_id in redacted or id(span.fact) in self._repeating:
                self._remove_text(fact)
                _remove_errors(fact)
            elif span_id in repeats_error or (fact.marker and self._is_of_chosen_run(span)):
                _remove_errors(fact)
            if self._choice.erasure:
                parent = spans.get(span.fact.parent_id)
                sides = {span_id in redacted, span.fact.parent_id in redacted}
                if parent and any(sides) and (len(sides) == 2 or parent.key != span.key):
                    _write_out_inherited_labels(fact, span.place.labels)
                self._rename_filing(fact, span)
                if span_id in redacted:
                    self._rename_person(fact, span)
            facts.append(fact)
        return facts, {span_key(spans[span_id].fact) for span_id in redacted}

    def _all(self) -> Iterator[FiledSpan]:
        return (span for spans in self._spans.values() for span in spans.values())

    def _choose(self, calls: Sequence[CountedCall]) -> None:
        rows, ended = self._choice.tasks, self._erasure.ended
        for span in self._all():
            if (is_chosen := rows.get(span.task_id)) is None:
                is_ended = span.place.session_id in ended or _run_of(span) in ended
                is_chosen = is_ended or self._choice.holds(span.fact, span.place)
            if is_chosen:
                self._own.add(id(span.fact))
        chosen = with_replays(calls, lambda call: id(call.fact) in self._own)
        for call in calls:
            spans = [self._spans[one.fact.trace_id][one.fact.span_id] for one in call.sightings]
            if call in chosen:
                for span in spans:
                    (self._repeating if rows.get(span.task_id) is False else self._own).add(id(span.fact))
            elif spans[0].task_id in rows:
                self._own -= {id(span.fact) for span in spans if span.task_id not in rows}
        # A declared task that has no row, such as a replay, goes whole too.
        declared = {span.task_id for span in self._all() if isinstance(span.key, str) and id(span.fact) in self._own}
        self._own |= {id(span.fact) for span in self._all() if span.task_id in declared}

    def _surrounds(self, span: FiledSpan) -> bool:
        return isinstance(span.key, bytes) and span.task_id not in self._choice.tasks and not _makes_a_task(span.fact)

    def _is_of_chosen_run(self, span: FiledSpan) -> bool:
        return _run_of(span) in self._choice.runs or self._choice.holds(span.fact, span.place)

    def _ancestors_that_repeat_errors(self, spans: dict[bytes, FiledSpan], own: set[bytes]) -> set[bytes]:
        """Returns the other spans that quote a redacted error. An exception also fails the task around its own."""
        found = set()
        for span_id in own:
            fact, seen = spans[span_id].fact, {span_id}
            message = fact.failure and fact.failure.message
            while message and fact.parent_id in spans and fact.parent_id not in seen:
                fact = spans[fact.parent_id].fact
                seen.add(fact.span_id)
                if fact.failure and message in (fact.failure.message or ""):
                    if fact.span_id in own:
                        break
                    found.add(fact.span_id)
        return found

    def _gather_names(self) -> None:
        erasure = self._erasure
        for fact, place, _, task_id in self._all():
            if id(fact) in self._own:
                labels = place.labels
                own = fact.labels or NO_LABELS  # a coding agent's own labels may have given way to others
                named = [labels.user, own.user, labels.subject, labels.subject_id]
                named += [one for one in (place.session_id, fact.session_id) if one not in erasure.shared]
                named += [tag[1] for tag in labels.tags + own.tags + fact.origin.tags if tag in erasure.tags]
                for holder in (task_id, fact.trace_id, ("session", place.session_id)):
                    self._names[holder].update(filter(None, named))

    def _rename_tasks(self) -> None:
        """Gives the chosen tasks their new ids. A status report follows the first task of its session with its name."""
        for span in sorted(self._all(), key=lambda span: span.fact.start_ns):
            if isinstance(span.key, str):
                declared, task_id = span.key, span.task_id
                if id(span.fact) in self._own and (declared := self._declared_id(span.key, task_id)) != span.key:
                    task_id = self.task_ids[span.task_id] = task_id_of(span.fact.trace_id, declared)
                self._reported_as.setdefault((span.place.session_id, span.key), declared)
                self._reported_as.setdefault((span.place.session_id, span.task_id), task_id)
            else:
                self._reported_as.setdefault((span.place.session_id, span.task_id), span.task_id)

    def _declared_id(self, declared: str, task_id: str) -> str:
        """Returns a declared task id's pseudonym. A random id names nobody and stays, so that late spans find it."""
        is_random = _RANDOM_TASK_ID.fullmatch(declared) and declared not in self._names[task_id]
        return declared if is_random else self._pseudonyms.name(declared)

    def _remove_text(self, fact: Fact) -> None:
        def hidden(ref: MessageRef) -> MessageRef:
            return replace(ref, digest=ref.digest and self._pseudonyms.number(ref.digest))

        def without_text(call: ModelCallFact) -> ModelCallFact:
            return replace(call, prompt=tuple(map(hidden, call.prompt)), answer=call.answer and hidden(call.answer))

        if fact.model_call:
            fact.model_call = without_text(fact.model_call)
        if fact.record and fact.record.part:
            fact.record = replace(fact.record, part=without_text(fact.record.part))
        if fact.tool_call and fact.tool_call.result:
            fact.tool_call = replace(fact.tool_call, result=hidden(fact.tool_call.result))

    def _rename_filing(self, fact: Fact, span: FiledSpan) -> None:
        """Renames the sessions, runs and reported tasks that must change in every span, chosen or not."""
        ended, pseudonyms = self._erasure.ended, self._pseudonyms

        def renamed(one: str | None) -> str | None:
            return pseudonyms.name(one) if one and one in ended else one

        if fact.marker and (report := fact.marker.report):
            unknown = pseudonyms.name(report.task_id) if fact.session_id in ended else report.task_id
            named = self._reported_as.get((fact.session_id, report.task_id), unknown)
            report = replace(report, task_id=named)
            fact.marker = replace(fact.marker, report=self._without_person(report, fact.session_id))
        if fact.call_labels and span.place.session_id in ended:
            fact.call_labels = replace(fact.call_labels, metric_key=pseudonyms.name(fact.call_labels.metric_key))
        fact.session_id = renamed(fact.session_id)
        if fact.labels:
            fact.labels = replace(fact.labels, run_id=renamed(fact.labels.run_id))
        origin = fact.origin
        fact.origin = self._origin(origin, renamed(origin.run_id), origin.tags)
        fact.origin.filed_run_id = renamed(origin.filed_run_id)

    def _without_person(self, report: StatusReport, session_id: str | None) -> StatusReport:
        """Replaces the person's names in a report. It may come in a trace of its own, so they are its session's."""
        names = self._folded(("session", session_id))
        given = {field: getattr(report, field) for field in ("execution_id", "name", "tool_status", "agent_status")}
        naming = {field: value for field, value in given.items() if value and mentions(value, names)}
        return replace(report, **{field: self._pseudonyms.name(value) for field, value in naming.items()})

    def _rename_person(self, fact: Fact, span: FiledSpan) -> None:
        is_own, pseudonyms = id(span.fact) in self._own, self._pseudonyms
        holder = span.task_id if is_own else fact.trace_id
        names = self._names[holder]

        def renamed(one: str | None) -> str | None:
            return pseudonyms.name(one) if one and one in names else one

        def tags(given: Tags) -> Tags:
            is_personal = partial(self._erasure.is_personal, folded_names=self._folded(holder))
            return tuple((tag, pseudonyms.name(value) if is_personal(tag, value) else value) for tag, value in given)

        if fact.session_id not in self._erasure.shared:
            fact.session_id = renamed(fact.session_id)
        fact.origin = self._origin(fact.origin, fact.origin.run_id, tags(fact.origin.tags))
        if labels := fact.labels:
            if labels.are_defaults:  # a coding agent's resource may name the developer
                fact.origin.resource = pseudonyms.number(fact.origin.resource)
            fact.labels = replace(
                labels,
                task_id=labels.task_id and self._declared_id(labels.task_id, span.task_id),
                subject=renamed(labels.subject),
                subject_id=renamed(labels.subject_id),
                user=renamed(labels.user),
                tags=tags(labels.tags),
            )
        if of_call := fact.call_labels:
            key = of_call.metric_key
            fact.call_labels = replace(
                of_call,
                metric_key=key if key in self._shared_keys else pseudonyms.name(key),
                deduplicated_from=pseudonyms.name(of_call.deduplicated_from),
                event_id=pseudonyms.name(of_call.event_id),
            )
        if fact.task_end:
            fact.task_end = replace(fact.task_end, skip_reason=None)

    def _origin(self, origin: Origin, run_id: str | None, tags: Tags) -> Origin:
        """Returns the origin with this run and these tags. `resource` is a hash of them, so it changes with them."""
        is_same = (run_id, tags) == (origin.run_id, origin.tags)
        resource = origin.resource if is_same else self._pseudonyms.number(origin.resource)
        return replace(origin, run_id=run_id, tags=tags, resource=resource)


def redact_late_spans(
    earlier: list[Fact], others: list[Fact], pseudonyms: Pseudonyms
) -> tuple[list[Fact], set[SpanKey]]:
    """Redacts repeats of the `earlier` redacted spans, and their tasks' late spans. Returns what `of_trace` does."""
    by_id: dict[bytes, list[Fact]] = defaultdict(list)
    for fact in earlier:
        by_id[fact.span_id].append(fact)

    def as_redacted(copy: Fact) -> Fact:
        """Returns the redacted span that this one repeats, if any. A repeat can still file it under another run."""
        for fact in by_id.get(copy.span_id, ()):
            if abs(fact.start_ns - copy.start_ns) <= ROUNDING_NS:
                if copy.origin.filed_at_ns <= fact.origin.filed_at_ns:
                    return fact
                filed = replace(fact.origin, filed_run_id=copy.origin.filed_run_id, filed_at_ns=copy.origin.filed_at_ns)
                return replace(fact, origin=filed)
        return copy

    facts, redacted = earlier + [as_redacted(fact) for fact in others], set(map(span_key, earlier))
    facts = _in_renamed_tasks(facts, redacted)
    for was_erased in (True, False):
        tree = SpanTree(facts)
        choice = _targets_for_late_spans(spans_of(tree).values(), redacted, pseudonyms, was_erased)
        if any(choice.tasks.values()):
            facts, more = Redaction([tree], (), choice, pseudonyms).of_trace(tree.trace_id)
            redacted |= more
    return without_repeats(facts), redacted


def span_key(fact: Fact) -> SpanKey:
    return fact.span_id[:8], fact.start_ns


def is_pseudonym(name: str | None) -> bool:
    return bool(name and _PSEUDONYM.fullmatch(name))


def casefolded(names: Iterable[str | None]) -> set[str]:
    """Returns the names in the form that `mentions` needs."""
    return {name.casefold() for name in names if name}


def mentions(text: str, names: Container[str]) -> bool:
    """True if one of the `folded` names stands in the text as whole words, as `ann` does in `chat-Ann-1`."""
    text = text.casefold()
    edges = [0, *(word.end() for word in _WORD.finditer(text))]
    parts = (text[start:end] for at, start in enumerate(edges) for end in edges[at + 1 : at + _MAX_WORDS_IN_NAME])
    return any(len(part) >= _MIN_NAME_CHARS and part in names for part in (text, *parts))


def messages_of(fact: Fact) -> list[MessageRef]:
    calls = filter(None, (fact.model_call, fact.record.part if fact.record else None))
    refs = (ref for call in calls for ref in (*call.prompt, call.answer))
    return [ref for ref in (*refs, fact.tool_call and fact.tool_call.result) if ref]


def _makes_a_task(fact: Fact) -> bool:
    return fact.role in ("model", "tool") or bool(fact.task_end or (fact.role == "agent" and fact.failure))


def _run_of(span: FiledSpan) -> str:
    return run_id_of(span.fact.origin, span.place.labels, span.place.session_id, span.fact.trace_id)


def _remove_errors(fact: Fact) -> None:
    if fact.failure and fact.failure.message:
        failure = with_message(fact.failure, None)
        fact.failure = replace(failure, code=failure.code or "")  # empty, so that it still counts as the reason given
    if fact.marker:
        fact.marker = replace(fact.marker, error_message=None)


def _write_out_inherited_labels(fact: Fact, inherited: Labels) -> None:
    """Copies inherited labels onto a span, so that renaming it or its parent does not rename the other."""
    labels = replace(
        fact.labels or NO_LABELS,
        subject=inherited.subject,
        subject_id=inherited.subject_id,
        user=inherited.user,
        tags=inherited.tags,
    )
    fact.labels = None if labels == NO_LABELS else labels


def _in_renamed_tasks(facts: list[Fact], redacted: set[SpanKey]) -> list[Fact]:
    """Gives late spans their task's new id. A span that only copies a task id is of the same task as its parent."""
    tree, renamed = SpanTree(facts), {}
    for child in tree.spans.values():
        if (parent := tree.parent(child)) and child.task_end is None:
            ids = {span_key(one) in redacted: tree.at(one).labels.task_id for one in (child, parent)}
            if is_pseudonym(ids.get(True)) and (former := ids.get(False)):
                renamed[former] = ids[True]
    return [
        replace(fact, labels=replace(fact.labels, task_id=renamed[fact.labels.task_id]))
        if fact.labels and fact.labels.task_id and fact.labels.task_id in renamed
        else fact
        for fact in facts
    ]


def _targets_for_late_spans(
    spans: Iterable[FiledSpan], redacted: set[SpanKey], pseudonyms: Pseudonyms, was_erased: bool
) -> RedactionTargets:
    """Selects the erased or else the redacted tasks that have received more spans, so that those are treated alike."""
    earlier: dict[str, list[Fact]] = defaultdict(list)
    late: dict[str, list[Fact]] = defaultdict(list)
    tasks: dict[str, bool] = {}
    for fact, _, _, task_id in spans:
        is_redacted = span_key(fact) in redacted
        (earlier if is_redacted else late)[task_id].append(fact)
        if _makes_a_task(fact):
            tasks[task_id] = tasks.get(task_id, False) or is_redacted
    if tasks and all(tasks.values()):  # with every task redacted, the spans around them go too
        of_trace = [fact for facts in earlier.values() for fact in facts]
        for task_id in late.keys() - tasks.keys():
            if not any(fact.labels and fact.labels.task_id for fact in late[task_id]):
                earlier[task_id], tasks[task_id] = of_trace, True
    tags, sessions = set(), set()
    for task_id in [task_id for task_id, is_redacted in tasks.items() if is_redacted]:
        known = {field: name for fact in earlier[task_id] for field, name in _names_in(fact) if is_pseudonym(name)}
        tasks[task_id] = bool(late[task_id]) and bool(known) == was_erased
        digests = {
            _message_key(ref): ref.digest
            for fact in earlier[task_id]
            if fact.model_call
            for ref in fact.model_call.prompt
        }
        for fact in late[task_id] if tasks[task_id] else ():
            for ref in fact.model_call.prompt if fact.model_call else ():  # else history would become steps again
                if ref.digest and (digest := digests.get(_message_key(ref))):
                    pseudonyms.numbers.setdefault(ref.digest, digest)
            for (kind, tag), name in _names_in(fact):
                if name and (pseudonym := known.get((kind, tag))):
                    pseudonyms.names.setdefault(name, pseudonym)
                    tags |= {(tag, name)} if kind == "tag" else set()
                    sessions |= {name} if kind in ("session", "run") else set()
    others = {fact.session_id for facts in late.values() for fact in facts if fact.session_id} - sessions
    return RedactionTargets(tasks, erasure=Erasure(tags, sessions, others) if was_erased else None)


def _message_key(ref: MessageRef) -> tuple[object, ...]:
    """Identifies a message without its digest, which redaction has changed."""
    return ref.role, ref.position, ref.tool_call_id, ref.chars


def _names_in(fact: Fact) -> Iterator[tuple[tuple[str, str], str | None]]:
    """Yields each name in a fact, keyed by its kind and, for a tag's value, by the tag."""
    labels = fact.labels or NO_LABELS
    yield ("session", ""), fact.session_id
    yield ("run", ""), labels.run_id or fact.origin.run_id
    for kind in ("user", "subject", "subject_id", "task_id"):
        yield (kind, ""), getattr(labels, kind)
    for name, value in fact.origin.tags + labels.tags:
        yield ("tag", name), value
