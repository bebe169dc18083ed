"""Prices, and changes to them."""

import json
from collections.abc import Sequence
from typing import Any

from spanledger.cli.output.terminal import facts, say, table
from spanledger.ledger.models import Price
from spanledger.ledger.pricing.changes import PriceChange
from spanledger.ledger.pricing.own_prices import Coverage, OwnPrice, plain, rates_in_words
from spanledger.ledger.pricing.price_file import fields_of
from spanledger.ledger.reports.quotes import Quote
from spanledger.ledger.reports.wording import count


def show_entries(entries: Sequence[OwnPrice], *, as_json: bool) -> None:
    if as_json:
        _print_json({"entries": list(map(fields_of, entries))})
    elif entries:
        _entry_table("Your own prices", entries)
    else:
        say("No prices of your own are stored. `spanledger prices show MODEL` gives a model's list price.")


def show_quote(call: Coverage, found: Quote, *, as_json: bool) -> None:
    if as_json:
        _print_json(
            {
                "model": call.model,
                "prices": [price.model_dump(mode="json") for price in found.prices],
                "assumptions": found.assumptions,
                "entries": list(map(fields_of, found.entries)),
                "other_entries": list(map(fields_of, found.other_entries)),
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


def show_changes(changes: Sequence[PriceChange]) -> None:
    for covers, old, new in changes:
        if old and new:
            say(f"Changed {covers}: {new.price} (it was {old.price}).")
        else:
            say(f"Added {new}." if new else f"Removed {old}.")
    if not changes:
        say("Nothing changed.")


def _entry_table(title: str, entries: Sequence[OwnPrice]) -> None:
    table(title, ("Calls", "Price"), ((str(entry.covers), entry.price) for entry in entries))


def _size(price: Price) -> str:
    return f"Above {count(price.above_input_tokens)} input tokens" if price.above_input_tokens else "Rates"


def _source(price: Price) -> str:
    listed = f"{price.provider}'s list price of {price.model}"
    if price.discount_pct:
        return f"{price.source}: {plain(price.discount_pct)}% off {listed}"
    return f"{price.source}: {listed if price.source == 'genai-prices' else 'your own rates'}"


def _print_json(body: dict[str, Any]) -> None:
    print(json.dumps(body, indent=2, default=lambda value: str(value) if hasattr(value, "year") else float(value)))
