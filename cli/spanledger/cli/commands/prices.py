"""`spanledger prices`, which shows prices and changes the user's own."""

import sys
from collections.abc import Sequence
from contextlib import closing
from datetime import date
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spanledger.cli import options as opt
from spanledger.cli.commands import command, group
from spanledger.cli.terminal import check_output, complain, facts, harmless, opened, say, show_price_date, table
from spanledger.ledger import BadInput
from spanledger.ledger.reports.wording import count

if TYPE_CHECKING:
    from spanledger.ledger.models import Price
    from spanledger.ledger.pricing.changes import PriceChange
    from spanledger.ledger.pricing.own_prices import Coverage, OwnPrice
    from spanledger.ledger.reports.quotes import Quote
    from spanledger.ledger.store import PriceEdit

ENTRIES_CHECKED = 50  # each is compared with all the others

Model = Annotated[str | None, opt.argument("[MODEL]")]
Provider = Annotated[
    str | None, typer.Option(metavar="NAME", help="For calls to this provider, such as openai or azure.")
]
Host = Annotated[str | None, typer.Option(metavar="NAME", help="For calls to this host, such as llm.example.com.")]
Tier = Annotated[
    str | None, typer.Option(metavar="NAME", help="For calls at this service tier, such as standard or batch.")
]
Region = Annotated[str | None, typer.Option(metavar="NAME", help="For calls in this region, such as eu or us-gov.")]
Above = Annotated[int | None, typer.Option(metavar="TOKENS", help="For calls with more input tokens than this.")]
FromDay = Annotated[
    str | None, typer.Option("--from", metavar="DAY", help="For calls from this day (UTC) on, such as 2026-12-01.")
]
UntilDay = Annotated[str | None, typer.Option(metavar="DAY", help="For calls before this day.")]

prices_group = group(
    "prices",
    """Show, update and set what models cost.

    Your own prices are stored in the ledger as entries, and win over the list prices.

    Examples:
        spanledger prices show gpt-5-mini
        spanledger prices set --provider openai --discount 15%
    """,
)


def _rate(flag: str, of: str) -> Any:
    return typer.Option(flag, metavar="USD", help=f"Dollars per million {of}.")


@command("show", of=prices_group)
def show_prices(
    model: Model = None,
    provider: Provider = None,
    host: Host = None,
    tier: Tier = None,
    region: Region = None,
    on: Annotated[
        str | None, typer.Option(metavar="DAY", help="Show the price on this day (UTC) instead of now.")
    ] = None,
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Show a model's rates, or list your own entries.

    MODEL is a model's or a deployment's name. The command shows its rates and where they come from, and exits with
    status 1 if it has none. Without MODEL, it lists your own entries.

    Examples:
        spanledger prices show gpt-5-mini
        spanledger prices show
    """
    from spanledger.ledger import Ledger
    from spanledger.ledger.pricing.book import PriceBook
    from spanledger.ledger.pricing.price_file import coverage_of
    from spanledger.ledger.reports.advice import ShellCommands, option_of
    from spanledger.ledger.reports.quotes import moment_on, quote

    fields = _coverage(model, provider, host, tier, region, None, on)
    call = coverage_of(fields, lambda key: "--on" if key == "from" else option_of(key))
    book = PriceBook()
    if db != opt.DEFAULT_DB or Path(db).exists():  # list prices need no ledger
        with Ledger(db) as ledger:
            book = ledger.price_book()
    day, call = call.since, call._replace(since=None)
    if call.model is None:
        entries = [
            one for one in book.own.entries if one.covers.overlaps(call) and (not day or one.covers.holds_on(day))
        ]
        _show_entries(entries, book.as_of, as_json=as_json)
        return
    found = quote(book, call, moment_on(day))
    _show_quote(call, found, book.as_of, as_json=as_json)
    if not found.prices:
        if not as_json:
            say(f"This command asks for its rates:\n{ShellCommands(db).ask_for_rates(call.model)}")
        raise typer.Exit(1)


@command("set", of=prices_group)
def set_entry(
    model: Model = None,
    input_usd: Annotated[str | None, _rate("--input", "input tokens")] = None,
    output_usd: Annotated[str | None, _rate("--output", "output tokens")] = None,
    cache_read: Annotated[str | None, _rate("--cache-read", "tokens read from the cache")] = None,
    cache_write: Annotated[str | None, _rate("--cache-write", "tokens written to the cache")] = None,
    rate: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=USD", help="Any other rate, as in cache_write_1h_mtok=6. Can be repeated."),
    ] = None,
    free: Annotated[bool, typer.Option("--free", help="The calls cost nothing.")] = False,
    listed: Annotated[bool, typer.Option("--listed", help="The rates that are assumed are right.")] = False,
    discount: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Take this much off the list price, as in 15%.")
    ] = None,
    same_as: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Price the calls as those of this other model.")
    ] = None,
    provider: Provider = None,
    host: Host = None,
    tier: Tier = None,
    region: Region = None,
    above: Above = None,
    since: FromDay = None,
    until: UntilDay = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Add or change one of your own prices.

    MODEL is a model's or a deployment's name. Without it, the entry covers every model of a --provider or --host. Give
    rates, --discount, --same-as, --listed or --free. If you type USD in place of a rate, the command asks for that
    rate. Stored calls keep their cost until you run `spanledger rebuild`.

    Examples:
        spanledger prices set our-finetune --input 0.30 --output 1.20
        spanledger prices set --provider openai --discount 15% --from 2026-12-01
        spanledger prices set prod-eu-1 --same-as gpt-5-mini
    """
    from spanledger.ledger.pricing.changes import with_fields
    from spanledger.ledger.pricing.rates import MAIN_RATES, RATE_NAMES
    from spanledger.ledger.reports.advice import option_of

    rates = dict(zip(MAIN_RATES, (input_usd, output_usd, cache_read, cache_write), strict=True))
    for key, _, usd in (pair.partition("=") for pair in rate or ()):
        if key not in RATE_NAMES:
            raise BadInput(f"--rate takes KEY=USD, and {key!r} is none of the keys: {', '.join(RATE_NAMES)}.")
        rates[key] = usd
    price = {key: _dollars(usd, key, model) for key, usd in rates.items() if usd is not None}
    price = _given({**price, "free": free or None, "listed": listed or None, "discount": discount, "same_as": same_as})
    if not price:
        raise BadInput("Say what the calls cost: --input and --output, --discount, --same-as or --free.")
    fields = _coverage(model, provider, host, tier, region, above, since, until) | price
    _change(db, lambda stored: with_fields(stored, fields, option_of), create=True)


@command(of=prices_group)
def remove(
    model: Model = None,
    provider: Provider = None,
    host: Host = None,
    tier: Tier = None,
    region: Region = None,
    above: Above = None,
    since: FromDay = None,
    until: UntilDay = None,
    every_match: Annotated[bool, typer.Option("--all", help="Remove every entry that matches.")] = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Remove one of your own prices.

    Give the entry's MODEL, and as many options as it takes to tell it from the other entries.

    Examples:
        spanledger prices remove our-finetune
        spanledger prices remove --provider openai --all
    """
    from spanledger.ledger.pricing.changes import without_entries
    from spanledger.ledger.pricing.price_file import coverage_of
    from spanledger.ledger.reports.advice import option_of

    coverage = coverage_of(_coverage(model, provider, host, tier, region, above, since, until), option_of)
    if not any(coverage) and not every_match:
        raise BadInput("Say what to remove: a model, --provider, --host or --all.")
    _change(db, lambda stored: without_entries(stored, coverage, every_match=every_match), create=False)


@command("import", of=prices_group)
def import_file(
    file: Annotated[str, opt.argument("FILE")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Also remove the stored entries that are not in the file.")
    ] = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Add a price file's entries to your own prices.

    FILE is a TOML file such as `spanledger prices export` writes.

    Examples:
        spanledger prices import prices.toml
    """
    from spanledger.ledger.pricing.changes import with_entries
    from spanledger.ledger.pricing.price_file import read_price_file

    given = read_price_file(file).entries
    _change(db, lambda stored: with_entries(() if replace else stored, given), create=True)


@command(of=prices_group)
def export(output: opt.Output = None, db: opt.Db = opt.DEFAULT_DB) -> None:
    """Write your own prices as a TOML price file.

    Examples:
        spanledger prices export -o prices.toml
    """
    from spanledger.ledger import Ledger

    check_output(output, db)
    with Ledger(db) as ledger:
        prices = ledger.own_prices()
    if not prices.entries:
        complain("No prices of your own are stored.")
    with opened(output, "utf-8") as file:
        file.write(prices.text)


def _change(db: str, edit: "PriceEdit", *, create: bool) -> None:
    """Applies `edit` to the stored prices, and says what changed and what to do next."""
    from spanledger.ledger import Ledger
    from spanledger.ledger.pricing.changes import first_day_of
    from spanledger.ledger.reports.advice import ShellCommands
    from spanledger.ledger.reports.quotes import cautions
    from spanledger.ledger.store import Store

    with closing(Store(db)) as store:
        ledger = Ledger(store)
        is_new = create and store.stored_prices.check_before_creating(edit)
        store.open(create=create)
        changes = store.stored_prices.change(edit)
        book = ledger.price_book()
    _show_changes(changes)
    for change in changes[:ENTRIES_CHECKED]:
        for caution in cautions(change.new, book) if change.new else ():
            complain(f"Note: {caution}")
    if file := _file_that_would_undo(changes):
        complain(
            f"Warning: SPANLEDGER_PRICES names {file}, which has another price for the same calls."
            " The next process that starts with it will store that price again, so change the file too."
        )
    if is_new:
        say(f"There was no ledger at {store.name}, so one was made.")
    elif changes:
        say(f"Stored calls keep their cost until you run:\n{ShellCommands(db).rebuild(first_day_of(changes))}")


def _file_that_would_undo(changes: "list[PriceChange]") -> str | None:
    """The price file in $SPANLEDGER_PRICES, if it has another price for calls that these changes cover."""
    from spanledger.ledger.pricing.price_file import read_price_file
    from spanledger.ledger.store import default_prices

    if not (file := default_prices()):
        return None
    try:
        in_file = {entry.covers: entry for entry in read_price_file(file).entries}
    except BadInput:  # no process can start with it
        return None
    return file if any(in_file.get(change.covers, change.new) != change.new for change in changes) else None


def _coverage(*values: str | int | None) -> dict[str, Any]:
    """The given values under a price file's keys. They come in the order of `COVERAGE_KEYS`."""
    from spanledger.ledger.pricing.price_file import COVERAGE_KEYS
    from spanledger.ledger.reports.parameters import named_day

    fields = _given(dict(zip(COVERAGE_KEYS, values, strict=False)))
    return fields | {key: named_day(fields[key]) or fields[key] for key in fields.keys() & {"from", "until"}}


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _dollars(text: str, key: str, model: str | None) -> Decimal | None:
    """Reads a rate, or asks for it. None if the user skips a cache rate."""
    from spanledger.ledger.reports.advice import ASK, option_of

    if text == ASK:
        text = _ask(key, model)
        if not text and key.startswith("cache_"):
            return None
    try:
        return Decimal(text.strip().removeprefix("$"))
    except InvalidOperation:
        raise BadInput(f"{option_of(key)} must be an amount of dollars such as 2.50, not {text!r}.") from None


def _ask(key: str, model: str | None) -> str:
    from spanledger.ledger.reports.advice import option_of

    what = f"per million {key.removesuffix('_mtok').replace('_', ' ')} tokens" if key.endswith("_mtok") else key
    skipping = " (Enter if it has no such rate)" if key.startswith("cache_") else ""
    print(harmless(f"{model}: dollars {what}{skipping}? "), end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        advice = f"Write a number in place of USD in {option_of(key)} USD."
        raise BadInput(f"There was no answer, so nothing changed. {advice}")
    return answer.strip()


def _show_entries(entries: "Sequence[OwnPrice]", as_of: date | None, *, as_json: bool) -> None:
    from spanledger.ledger.pricing.price_file import fields_of

    if as_json:
        _print_json({"entries": list(map(fields_of, entries))})
        return
    if entries:
        _entry_table("Your own prices", entries)
    else:
        say("No prices of your own are stored. `spanledger prices show MODEL` gives a model's list price.")
    show_price_date(as_of)


def _show_quote(call: "Coverage", found: "Quote", as_of: date | None, *, as_json: bool) -> None:
    from spanledger.ledger.pricing.own_prices import rates_in_words
    from spanledger.ledger.pricing.price_file import fields_of

    if as_json:
        _print_json(
            {
                "model": call.model,
                "prices": [price.model_dump(mode="json") for price in found.prices],
                "assumptions": found.assumptions,
                "entries": list(map(fields_of, found.entries)),
                "other_entries": list(map(fields_of, found.other_entries)),
                "prices_as_of": as_of,
            }
        )
        return
    say(f"{call}" if found.prices else f"There is no price for {call}.", "bold")
    if found.prices:
        facts(
            *((_size(price), rates_in_words(price.rates)) for price in found.prices),
            ("Source", _source(found.prices[0])),
            *(("Your entry", str(entry)) for entry in found.entries),
            *(("It assumes", assumption) for assumption in found.assumptions),
        )
    _entry_table("Your entries that do not apply on these terms", found.other_entries)
    show_price_date(as_of)


def _show_changes(changes: "Sequence[PriceChange]") -> None:
    for covers, old, new in changes:
        if old and new:
            say(f"Changed {covers}: {new.price} (it was {old.price}).")
        else:
            say(f"Added {new}." if new else f"Removed {old}.")
    if not changes:
        say("Nothing changed.")


def _entry_table(title: str, entries: "Sequence[OwnPrice]") -> None:
    table(title, ("Calls", "Price"), ((str(entry.covers), entry.price) for entry in entries))


def _size(price: "Price") -> str:
    return f"Above {count(price.above_input_tokens)} input tokens" if price.above_input_tokens else "Rates"


def _source(price: "Price") -> str:
    from spanledger.ledger.pricing.own_prices import plain_number

    listed = f"{price.provider}'s list price of {price.model}"
    if price.discount_pct:
        return f"{price.source}: {plain_number(price.discount_pct)}% off {listed}"
    return f"{price.source}: {listed if price.source == 'genai-prices' else 'your own rates'}"


def _print_json(body: dict[str, Any]) -> None:
    import json

    print(json.dumps(body, indent=2, default=lambda value: str(value) if hasattr(value, "year") else float(value)))
