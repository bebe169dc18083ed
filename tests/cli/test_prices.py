"""Contract prices. Each call has a million tokens of input and of output, so gpt-5-mini's list price is $2.25."""

import io
import shlex
import threading
from pathlib import Path

import pytest

from spanledger.ledger import BadInput, Ledger
from spanledger.ledger.pricing.changes import with_fields
from spanledger.ledger.reports.advice import ShellCommands
from spanledger.ledger.store import Store
from tests.support.spans import batch_of, chat, request

MILLIONS = (10**6, 10**6)
DAY_MS = 86_400_000
BATCH = {"openai.response.service_tier": "batch"}


def call(day=25, **options):
    start = (day - 25) * DAY_MS + options.pop("ms", 0)
    more = {"gen_ai.usage.cache_read.input_tokens": 0, **options.pop("more", {})}
    return chat(None, start, start + 1, MILLIONS, more=more, **options)


@pytest.fixture
def priced(send, ledger):
    """Stores one call, and returns it as the ledger priced it."""
    runs = iter(range(1000))

    def store_one(day=25, **options):
        send(call(day, **options), run=(run := f"run-{next(runs)}"))
        return ledger.task(ledger.run_usage(run).items[0].task_id).calls[0]

    return store_one


@pytest.fixture
def prices(cli, store):
    def succeed(line):
        outcome = cli("prices", *shlex.split(line))
        assert outcome.status == 0, outcome.err
        return outcome

    return succeed


def paste(cli, line):
    program, *arguments = shlex.split(line)
    assert program == "spanledger"
    assert "--db" in arguments
    return cli(*arguments)


def test_a_discount_follows_the_sellers_list_and_no_other(prices, priced):
    assert "Added every model at openai: 20% off the list." in prices("set --provider OpenAI --discount 20%").out
    plain = priced()
    assert (plain.estimated_cost_usd, plain.price.source, plain.price.discount_pct) == (1.8, "price file", 20)
    assert plain.lacks == []
    assert priced(more=BATCH).estimated_cost_usd == 0.9
    assert priced(provider=None).estimated_cost_usd == 1.8
    assert priced(provider="azure").estimated_cost_usd == 2.25
    assert priced(model="claude-haiku-4-5").estimated_cost_usd == 6  # through OpenAI's client
    assert priced(model="in-house").estimated_cost_usd is None
    prices("set gpt-5-mini --discount 0%")
    assert priced().estimated_cost_usd == 2.25


def test_a_discount_keeps_the_rates_for_long_calls(prices, priced):
    prices("set gpt-5.4 --discount 10")
    assert priced(model="gpt-5.4").estimated_cost_usd == 24.75  # of $5 and $22.50
    assert "Above 272,000 input tokens $4.5 input, $20.25 output" in prices("show gpt-5.4").words


def test_entries_hold_from_the_start_of_a_day_until_the_start_of_another(prices, priced):
    prices("set gpt-5-mini --input 1 --output 2 --from 2026-12-27")
    prices("set gpt-5-mini --input 1 --output 1 --from 2026-12-24")
    prices("set gpt-5-mini --free --from 2026-12-25 --until 2026-12-26")
    moments = [(24, -1), (24, 0), (25, 0), (26, -1), (26, 0), (27, -1), (27, 0)]
    assert [priced(day, ms=ms).estimated_cost_usd for day, ms in moments] == [2.25, 2, 0, 0, 2, 2, 3]
    assert prices("show gpt-5-mini --on 2026-12-26 --json").json["prices"][0]["rates"]["output_mtok"] == 1


def test_an_entry_for_a_host_or_tier_outranks_a_plain_one_and_assumes_nothing(prices, priced):
    prices("set gpt-5-mini --input 1 --output 1 --provider openai")
    prices("set gpt-5-mini --input 2 --output 2 --host https://EU.example.com:8443/v1")
    prices("set gpt-5-mini --input 3 --output 3 --tier Batch")
    prices("set --host localhost --free")
    calls = [
        priced(),
        priced(more={"server.address": "eu.example.com"}),
        priced(more={"server.address": "eu.example.com", **BATCH}),
        priced(model="llama3.3", more={"server.address": "localhost:11434"}),
        priced(more={"openai.response.service_tier": "flex"}),
    ]
    assert [one.estimated_cost_usd for one in calls] == [2, 4, 6, 0, 2]
    assert [one.lacks for one in calls] == [[], [], [], [], ["calls_at_assumed_rate"]]


def test_an_entry_for_the_standard_tier_leaves_the_others_on_the_list(prices, priced):
    prices("set gpt-5-mini --input 1 --output 1 --tier default")
    prices("set gpt-5-mini --discount 60% --tier overnight")
    overnight = priced(more={"openai.response.service_tier": "overnight"})
    assert (priced().estimated_cost_usd, priced(more=BATCH).estimated_cost_usd) == (2, 1.125)
    assert (overnight.estimated_cost_usd, overnight.lacks) == (0.9, [])


def test_a_deployment_costs_what_its_real_model_does(prices, priced, cli):
    prices("set prod-eu --same-as gpt-5-mini")
    prices("set prod-eu --same-as claude-haiku-4-5 --from 2026-12-26")
    prices("set --provider azure --discount 20%")
    assert priced(model="prod-eu", provider="azure").estimated_cost_usd == 1.8
    assert priced(26, model="prod-eu", provider="anthropic").estimated_cost_usd == 6
    assert "priced as gpt-5-mini, 50% off the list (it was priced as" in prices("set prod-eu --discount 50%").out
    assert priced(model="prod-eu", provider="azure").estimated_cost_usd == 1.125
    prices("set tuned --input 4 --output 4")
    prices("set prod-us --same-as tuned")
    assert priced(model="prod-us").estimated_cost_usd == 8
    assert "prod-us is to be priced as tuned" in cli("prices", "remove", "tuned").err


def test_a_change_says_what_it_changed_and_what_it_leaves_out(prices):
    added = prices("set gpt-5-mini --input $0.20 --output 1.6")
    assert "Added gpt-5-mini: $0.2 input, $1.6 output per million tokens." in added.out
    assert "the entry lacks: cache_read_mtok" in added.err
    assert "$1.6 output, $0.02 cache read per million tokens (it was" in prices("set gpt-5-mini --cache-read .02").out
    assert prices("set GPT-5-mini --input 0.2").words == "Nothing changed."
    assert "takes precedence: gpt-5-mini" in prices("set --provider openai --discount 5%").err
    assert "opnai is no seller" in prices("set --provider opnai --discount 5%").err
    shown = prices("show gpt-5-mini-2025-08-07").words
    assert "price file: your own rates" in shown
    assert "do not apply" not in prices("show claude-haiku-4-5").words


def test_remove_takes_one_entry_unless_told_otherwise(prices, cli):
    for tier in ("batch", "flex", "priority"):
        prices(f"set m --free --tier {tier}")
    prices("set other --free")
    assert "Several entries match" in cli("prices", "remove", "m").err
    assert prices("remove m --tier flex").out.startswith("Removed m at the tier flex: free.\nStored")
    prices("remove m --all")
    assert prices("show --json").json == {"entries": [{"model": "other", "free": True}]}
    assert cli("prices", "remove", "m").status == 2


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("m", "Say what the calls cost"),
        ("m --input 1", "--output is missing"),
        ("m --input 1,5 --output 1", "--input must be an amount"),
        ("m --input nan --output 1", "--input must be a number"),
        ("m --input 1 --output 1 --discount 5%", "--discount cannot stand beside rates"),
        ("m --rate searches=1", "'searches' is none of the keys"),
        ("--discount 5%", "--provider is missing"),
        ("--provider openai --input 1 --output 1", "MODEL is missing"),
        ("--provider openai --discount 0.15", "could mean 0.15% or 15%"),
        ("--provider openai --discount 150%", "from 0 to 100"),
        ("m --free --from 1/2/2026", "--from must be a day"),
        ("m --free --from 2026-01-02 --until 2026-01-02", "--until must be after"),
        ("m --free --host *.example.com", "--host must be one host"),
        ("m --same-as gtp-5", "gtp-5, for which there would be no price"),
    ],
)
def test_a_mistake_is_named_and_makes_no_ledger(line, named, cli, tmp_path):
    refused = cli("prices", "set", *line.split(), "--db", tmp_path / "new.db")
    assert (refused.status, named in refused.err, list(tmp_path.iterdir())) == (2, True, []), refused.err


CONTRACT = """
[models."our-finetune"]
input_mtok = 0.30
output_mtok = 1.20
[aliases]
"prod.eu" = "gpt-5-mini"
[[prices]]
provider = "openai"
discount = "12.5%"
from = 2026-12-01
until = "2027-12-01"
[[prices]]
model = 'tts "é" \\'
host = "[::1]"
input_mchars = 1e2
"""


def test_import_adds_to_the_stored_entries_and_an_export_reads_back_the_same(prices, tmp_path):
    (file := tmp_path / "contract.toml").write_text(CONTRACT, encoding="utf-8")
    prices("set earlier --free")
    assert prices(f"import {file}").out.count("Added") == 4
    prices(f"export -o {tmp_path}/all.toml")
    assert prices(f"import {tmp_path}/all.toml --replace").words == "Nothing changed."
    assert prices(f"import {file} --replace").out.startswith("Removed earlier: free.\nStored")


def test_a_processs_price_file_adds_its_entries_and_names_those_that_it_changes(
    prices, cli, caplog, tmp_path, monkeypatch
):
    (file := tmp_path / "contract.toml").write_text(CONTRACT, encoding="utf-8")
    monkeypatch.setenv("SPANLEDGER_PRICES", str(file))
    assert "SPANLEDGER_PRICES" not in prices("set mine --free").err
    cli("rebuild")
    assert not caplog.records
    assert len(cli("prices", "show", "--json").json["entries"]) == 1 + 4

    changed = prices("set our-finetune --input 9 --output 9")
    assert f"SPANLEDGER_PRICES names {file}" in changed.err
    paste(cli, changed.out.splitlines()[-1])
    assert not caplog.records
    cli("rebuild")
    (warning,) = caplog.messages
    assert warning.splitlines()[1:] == [
        "  our-finetune: $0.3 input, $1.2 output per million tokens (it was $9 input, $9 output per million tokens)"
    ]
    assert cli("prices", "show", "mine").status == 0


@pytest.mark.databases("sqlite", "postgresql")
def test_processes_with_different_price_files_all_price_by_both(database, tmp_path):
    (first := tmp_path / "first.toml").write_text("[models.ours]\ninput_mtok = 2\noutput_mtok = 10")
    (second := tmp_path / "second.toml").write_text('[aliases]\n"prod-1" = "ours"')
    stores = [Store(database, prices=file).open(create=True) for file in (first, second)]
    for store, model in zip(stores, ("prod-1", "ours"), strict=True):
        store.append(batch_of(request(chat(model=model, tokens=(1000, 100)), run=model)))
        with Ledger(store) as ledger:
            assert ledger.run_summary(model).estimated_cost_usd == 0.003
        assert len(store.prices().own.entries) == 2


def test_a_price_file_that_proves_wrong_only_once_the_database_is_back_costs_no_span(store, database, tmp_path, caplog):
    (file := tmp_path / "prices.toml").write_text('[aliases]\n"prod-1" = "unheard-of"')
    late = Store(database, prices=file)
    with pytest.raises(BadInput, match="no price"):
        late.open(create=True)
    late.open(create=True).append(batch_of(request(chat())))
    assert "price file was not added" in caplog.text
    with Ledger(late) as ledger:
        assert ledger.run_summary("r").total_tokens == 110


@pytest.mark.databases("sqlite", "postgresql")
def test_changes_made_at_once_all_hold(store, database):
    def add(name):
        other = Store(database).open(create=False)
        other.stored_prices.change(lambda stored: with_fields(stored, {"model": name, "free": True}, str))
        other.close()

    threads = [threading.Thread(target=add, args=[name]) for name in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(entry.covers.model for entry in store.stored_prices.current().entries) == list("abcd")


@pytest.mark.databases("sqlite", "postgresql")
def test_rebuild_since_leaves_earlier_calls_alone_and_says_how_totals_moved(prices, cli, send, ledger):
    send(call(25), call(26), call(27), call(27, model="claude-haiku-4-5", provider="anthropic"))
    ledger.runs()
    prices("set --provider openai --discount 20%")
    rebuilt = cli("rebuild", "--since", "2026-12-26").words
    assert rebuilt.startswith("Rebuilt 3 traces with model calls from 2026-12-26 on.")
    assert "Cost $10.5000 before, $9.6000 now: -$0.9000 (-8.6%)" in rebuilt
    assert rebuilt.endswith("gpt-5-mini openai $4.5000 $3.6000 -$0.9000 (-20.0%)")
    assert [day.estimated_cost_usd for day in ledger.usage("day").items] == [2.25, 1.8, 7.8]
    assert cli("rebuild", "--since", "2026-12-26").err == "No total moved.\n"
    assert cli("rebuild", "--since", "2027-01-01").words.startswith("Rebuilt 0 traces")


def test_the_advice_for_unpriced_models_works_when_pasted(prices, cli, send, ledger, monkeypatch):
    prices("set earlier --free")
    cached = {"gen_ai.usage.cache_read.input_tokens": 500_000}
    send(call(25), call(26, model="-It's $(mine)", more=cached), call(27, model="other"))
    monkeypatch.delenv("SPANLEDGER_DATABASE")
    first, second, rebuild = ledger.run_summary("r").advice[0].message.splitlines()[1:]
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert "Write a number in place of USD" in paste(cli, first).err
    monkeypatch.setattr("sys.stdin", io.StringIO("1\n2\n0.1\n\n"))
    assert (paste(cli, first).status, paste(cli, second.replace("USD", "3")).status) == (0, 0)
    assert "Rebuilt 2 traces" in (rebuilt := paste(cli, rebuild).words)
    assert "Unpriced calls 2 before, 0 now" in rebuilt
    summary = ledger.run_summary("r")
    assert (summary.estimated_cost_usd, summary.complete) == (pytest.approx(2.25 + 2.55 + 6), True)


def test_advice_never_holds_a_password(monkeypatch):
    url = "postgresql://me:secret@db.example.com/ledger?sslmode=require"
    assert (
        ShellCommands(url).ask_for_rates("m").endswith("--db 'postgresql://me@db.example.com/ledger?sslmode=require'")
    )
    monkeypatch.setenv("SPANLEDGER_DATABASE", url)
    assert ShellCommands(url).rebuild() == 'spanledger rebuild --db "$SPANLEDGER_DATABASE"'


def test_the_documented_price_file_is_valid(prices, tmp_path):
    page = (Path(__file__).parents[2] / "docs/ask/prices.md").read_text()
    (tmp_path / "prices.toml").write_text(page.split("```toml")[1].split("```")[0])
    assert prices(f"import {tmp_path}/prices.toml").out.count("Added") == 5
