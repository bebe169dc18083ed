"""Setting budgets, and spend of the current period to hold them against."""

import time

from spanledger.ledger import Ledger
from tests.support.spans import BASE_NS, chat

CENT = (8_000, 4_000)  # tokens, at gpt-5-mini's $0.25 and $2 per million


def set_budget(store, max_cost, per="month", *, each=None, where=None):
    account, _ = Ledger(store).budget_account(each=each, where=where, per=per)
    store.change_budget(account, None if max_cost is None else round(max_cost * 1e9))


def now_ms():
    """As a time for hand-made spans."""
    return (time.time_ns() - BASE_NS) // 10**6


def cents(count, customer="acme", *, at_ms=None, parent=None, more=None, **options):
    """One call that costs this many cents, from another language's SDK."""
    at_ms, tokens = now_ms() if at_ms is None else at_ms, (CENT[0] * count, CENT[1] * count)
    return chat(parent, at_ms, at_ms + 1, tokens, more={"spanledger.tag.customer": customer, **(more or {})}, **options)


def balances(ledger, field="spent_usd"):
    return {(one.name, one.per): round(one[field], 9) for one in ledger.budgets().items}
