"""`spanledger compare`, for the terminal or as Markdown."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from spanledger.cli import options as opt
from spanledger.cli.commands import command
from spanledger.cli.terminal import end_with_gate, harmless, one_line, say, show, table
from spanledger.ledger import BadInput
from spanledger.ledger.reports.wording import UNKNOWN, about, at_least, count, duration, money, nonzero_flags, percent

if TYPE_CHECKING:
    from spanledger.ledger.models import Bound, Change, Comparison, MissingCosts, Side, SpendChange

_Formatter = Callable[[float | None], str]

_FIGURES: dict[str, tuple[str, _Formatter]] = {
    "estimated_cost_usd": ("Cost", money),
    "total_tokens": ("Tokens", count),
    "total_input_tokens": ("Input tokens", count),
    "total_output_tokens": ("Output tokens", count),
    "cached_input_tokens": ("Cached input tokens", count),
    "llm_step_count": ("Model calls", count),
    "tool_call_count": ("Tool calls", count),
    "task_count": ("Tasks", count),
    "failed_count": ("Failed tasks", count),
    "cache_hit_pct": ("Cache hit rate", percent),
    "wasted_cost_usd": ("Spent on failures", money),
    "avg_cost_per_task_usd": ("Cost per task", money),
    "avg_tokens_per_task": ("Tokens per task", count),
    "avg_duration_ms": ("Duration per task", duration),
    "fallback_count": ("Fallbacks", count),
    "wall_time_ms": ("Wall time", duration),
    "elapsed_ms": ("Model time", duration),
}
_PARTS = {
    "changed": "Changed subjects",
    "unchanged": "Unchanged subjects",
    "added": "New subjects",
    "removed": "Removed subjects",
    "without_subject": "Tasks without a subject",
}
_SIGNS: "dict[Bound, str]" = {"exact": "", "at_least": "≥ ", "at_most": "≤ ", "approximate": "≈ "}
_MISSING = "  with missing"
_SPEND = (">Cost in A", ">Cost in B", ">Change", ">Change in tokens")


class _Table(NamedTuple):
    title: str
    headers: tuple[str, ...]
    rows: list[tuple[str, ...]]


@command()
def compare(
    a: Annotated[str, opt.argument("A")],
    b: Annotated[str, opt.argument("B")],
    sessions: Annotated[
        bool, typer.Option("--sessions", help="Take A and B for sessions, even if there are runs with those ids.")
    ] = False,
    max_increase: Annotated[
        str | None,
        typer.Option(metavar="PERCENT", help="Exit with status 1 if the cost rose by more than this, such as 10%."),
    ] = None,
    max_cost: opt.MaxCost = None,
    max_missing: opt.MaxMissing = None,
    allow_incomplete: opt.AllowIncomplete = False,
    top: Annotated[int, typer.Option(metavar="N", help="How many changed, new and removed subjects to list.")] = 20,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Compare two runs or two sessions.

    A is the id of the baseline, and B that of the run or session to judge. With --max-increase or --max-cost, the
    command can fail a CI job if B costs too much.

    Examples:
        spanledger compare nightly-41 nightly-42
        spanledger compare main-812 pr-97 --max-increase 10% --markdown
    """
    from spanledger.ledger import Ledger

    if as_json and as_markdown:
        raise BadInput("Choose --json or --markdown, not both.")
    with Ledger(db) as ledger:
        found = ledger.compare(
            a,
            b,
            kind="sessions" if sessions else None,
            max_increase=max_increase,
            max_cost=max_cost,
            max_missing=max_missing,
            allow_incomplete=allow_incomplete,
            top=top,
        )
    show(found, _show_as_markdown if as_markdown else _show_comparison, as_json=as_json)
    end_with_gate(found.gate, has_body=as_json or as_markdown)


def _show_comparison(found: "Comparison") -> None:
    say(f"A: {_described(found.a, one_line(found.a.id, 600))}", "bold")
    say(f"B: {_described(found.b, one_line(found.b.id, 600))}", "bold")
    say(found.verdict)
    for one in _tables(found, one_line):
        table(*one)
    say()
    for warning in found.warnings:
        say(f"Warning: {warning}", "yellow")


def _show_as_markdown(found: "Comparison") -> None:
    ids = (found.a.id, found.b.id)
    bullets = [f"{name}: {_described(side, _code(side.id))}" for name, side in (("A", found.a), ("B", found.b))]
    if found.gate:
        bullets += [f"**Gate failed:** {_quoting(reason, ids)}" for reason in found.gate.reasons]
        bullets += ["**Gate passed.**"] if found.gate.passed else []
    bullets += [f"**Warning:** {_quoting(warning, ids)}" for warning in found.warnings]
    tables = (_markdown_table(*one) for one in _tables(found, _code))
    say("\n\n".join((f"### {found.verdict}", "\n".join(f"- {bullet}" for bullet in bullets), *tables)))


def _described(side: "Side", name: str) -> str:
    return name if side.complete else f"{name} (incomplete; {nonzero_flags(side.gaps)})"


def _tables(found: "Comparison", as_text: Callable[[str], str]) -> Iterator[_Table]:
    """The tables of a comparison. `as_text` makes users' text safe for the terminal or for Markdown."""
    yield _Table(
        "Side by side",
        ("Figure", ">A", ">B", ">Change", ">Relative"),
        [row for one in found.changes for row in _figure_rows(one)],
    )
    parts: list[tuple[str, ...]] = []
    for part in found.parts:
        name = _PARTS[part.name] + (f" ({part.subject_count:,})" if part.subject_count else "")
        parts += _spend_rows(part, name, *map(count, (part.a_task_count, part.b_task_count)))
    yield _Table("Where the change comes from", ("Part", ">Tasks in A", ">Tasks in B", *_SPEND), parts)
    for title, subjects, whole in (
        ("Subjects that moved most", found.subjects, found.changed_count),
        ("New subjects, only in B", found.added_subjects, found.only_in_b_count),
        ("Removed subjects, only in A", found.removed_subjects, found.only_in_a_count),
    ):
        cut = f": {len(subjects):,} of {whole:,} (see --top)" if len(subjects) < whole else ""
        if subjects:
            rows = [row for one in subjects for row in _spend_rows(one, as_text(one.subject))]
            yield _Table(title + cut, ("Subject", *_SPEND), rows)


def _figure_rows(figure: "Change") -> Iterator[tuple[str, ...]]:
    (name, shown), bound, margin = _FIGURES[figure.name], figure.bound, figure.margin
    relative = "" if figure.change_pct is None else _change(figure.change_pct, bound, percent)
    yield name, *_sides(figure.a, figure.b, bound, shown), _change(figure.change, bound, shown), relative
    if missing := _missing_cells(figure):
        yield _MISSING, *missing, _range(margin.low_pct, margin.high_pct, percent) if margin else ""


def _spend_rows(spend: "SpendChange", *first_cells: str) -> Iterator[tuple[str, ...]]:
    a, b = _sides(spend.a_cost_usd, spend.b_cost_usd, spend.cost_bound, money)
    yield (
        *first_cells,
        a if spend.a_task_count else "-",
        b if spend.b_task_count else "-",
        _change(spend.cost_change_usd, spend.cost_bound, money),
        _change(spend.token_change, spend.token_bound, count),
    )
    if missing := _missing_cells(spend):
        yield _MISSING, *[""] * len(first_cells[1:]), *missing, ""


def _missing_cells(change: "MissingCosts") -> tuple[str, ...]:
    """What A and B lack, and the range of the change with that. Empty if neither has a gap with a size."""
    sides, margin = (change.a_missing_cost_usd, change.b_missing_cost_usd), change.margin
    if not any(sides):
        return ()
    cells = (UNKNOWN if usd is None else f"+ {about(usd)}" if usd else "" for usd in sides)
    return *cells, _range(margin.low_usd, margin.high_usd, money) if margin else ""


def _sides(a: float | None, b: float | None, bound: "Bound", shown: _Formatter) -> tuple[str, str]:
    return (
        at_least(shown(a), complete=bound in ("exact", "at_least")),
        at_least(shown(b), complete=bound in ("exact", "at_most")),
    )


def _change(value: float | None, bound: "Bound", shown: _Formatter) -> str:
    if value is None or bound == "unknown":
        return UNKNOWN
    return _SIGNS[bound] + _signed(value, shown)


def _range(low: float | None, high: float | None, shown: _Formatter) -> str:
    return "" if low is None or high is None else f"{_signed(low, shown)} to {_signed(high, shown)}"


def _signed(value: float, shown: _Formatter) -> str:
    return f"{'+' if value > 0 else ''}{shown(value)}"


def _code(text: str) -> str:
    """Users' text goes in code spans, where GitHub's markup, links and mentions have no effect."""
    words = harmless(one_line(text)) or repr(text[:20])
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    padding = " " if "`" in words else ""
    return f"{fence}{padding}{words}{padding}{fence}"


def _quoting(sentence: str, names: Iterable[str]) -> str:
    """Puts the `names` in one of the ledger's sentences, which quote them as Python does, in code spans."""
    by_quotation = {repr(name): name for name in names}
    return re.sub("|".join(map(re.escape, by_quotation)), lambda found: _code(by_quotation[found[0]]), sentence)


def _markdown_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A header that begins with > marks a column of figures."""
    alignments = ["--:" if header.startswith(">") else ":--" for header in headers]
    lines = ([header.removeprefix(">") for header in headers], alignments, *rows)
    return "\n".join((f"**{title}**", "", *(f"| {' | '.join(map(_cell, line))} |" for line in lines)))


def _cell(text: str) -> str:
    """Escapes pipes, which end a cell even within a code span, and keeps an indent, which Markdown would drop."""
    return re.sub("^  ", "&emsp;", text).replace("|", r"\|")
