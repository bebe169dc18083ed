"""The scripted provider's caches, against counts worked out from the sellers' rules."""

from types import SimpleNamespace

import pytest

from tests.support import prefix_caches as caches
from tests.support.prefix_caches import HOUR, MINUTE, Block, Prompt
from tests.support.prose import prose

SONNET, GPT_56 = "claude-sonnet-4-5", "gpt-5.6-terra"


def block(role, tokens, marker=None, word="tea"):
    """Of that many tokens, one of which is the role."""
    return Block(role, f" {word}" * (tokens - 1), marker)


def opened(kind, model, **options):
    """Returns a function that sends blocks, and gives (tokens read, tokens written by lifetime)."""
    time = SimpleNamespace(now=0)
    cache = kind(lambda: time.now, **options)

    def send(*blocks, after=10, **body):
        time.now += after
        visit = cache.look_up(Prompt(model, list(blocks), body))
        cache.store(visit)
        return visit.read, visit.written

    return send


SYSTEM, MARKED_SYSTEM = block("system", 2000), block("system", 2000, "5m")
QUESTION, OTHER_QUESTION = block("user", 300), block("user", 300, word="jam")
ANSWER = block("assistant", 50)


def test_tokens_are_pieces_of_words_and_marks():
    assert caches.tokenise("Reconciliation of 12345, twice.") == (
        *("Reconc", "iliati", "on", " of", " 123", "45", ",", " twice", "."),
    )
    assert 4.1 < len(prose("any", 2000)) / len(caches.tokenise(prose("any", 2000))) < 4.8


def test_a_string_is_one_text_block_and_a_marker_is_no_part_of_it():
    marked = [{"type": "text", "text": "Hello.", "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    plain, listed = (
        caches.read_anthropic({"model": SONNET, "messages": [{"role": "user", "content": content}]})
        for content in ("Hello.", marked)
    )
    assert plain.tokens == listed.tokens
    assert (plain.blocks[0].marker, listed.blocks[0].marker) == (None, "1h")


def test_anthropic_keeps_entries_only_at_breakpoints():
    send = opened(caches.AnthropicCache, SONNET)
    assert send(SYSTEM, QUESTION) == (0, {})
    assert send(SYSTEM, QUESTION._replace(marker="5m")) == (0, {"5m": 2300})
    assert send(SYSTEM, OTHER_QUESTION._replace(marker="5m")) == (0, {"5m": 2300})
    assert send(SYSTEM, QUESTION, ANSWER, block("user", 100, "5m")) == (2300, {"5m": 150})


@pytest.mark.parametrize(("model", "minimum"), [(SONNET, 1024), ("claude-haiku-4-5", 4096), ("claude-opus-5-5", 512)])
def test_anthropic_ignores_a_breakpoint_below_the_minimum(model, minimum):
    send = opened(caches.AnthropicCache, model)
    assert send(block("user", minimum - 1, "5m")) == (0, {})
    assert send(block("user", minimum, "5m")) == (0, {"5m": minimum})


@pytest.mark.parametrize(("role", "added", "read"), [("user", 19, 2000), ("user", 20, 0), ("result", 30, 2000)])
def test_anthropic_looks_back_twenty_positions(role, added, read):
    send = opened(caches.AnthropicCache, SONNET)
    send(MARKED_SYSTEM)
    assert send(SYSTEM, *[block(role, 10)] * (added - 1), block(role, 10, "5m"))[0] == read


def test_anthropic_renews_what_it_reads_and_charges_each_lifetime():
    send = opened(caches.AnthropicCache, SONNET)
    blocks = SYSTEM._replace(marker="1h"), QUESTION._replace(marker="5m")
    assert send(*blocks) == (0, {"1h": 2000, "5m": 300})
    assert send(*blocks, after=299) == send(*blocks, after=299) == (2300, {})
    assert send(*blocks, after=301) == (2000, {"5m": 300})
    assert send(*blocks, after=HOUR + 1) == (0, {"1h": 2000, "5m": 300})


@pytest.mark.parametrize(("setting", "read"), [("max_tokens", 3400), ("thinking", 3100), ("speed", 1100)])
def test_each_of_anthropics_settings_loses_its_own_part(setting, read):
    send = opened(caches.AnthropicCache, SONNET)
    blocks = block("tools", 1100, "5m"), MARKED_SYSTEM, QUESTION._replace(marker="5m")
    send(*blocks)
    assert send(*blocks, **{setting: "other"})[0] == read


def test_an_entry_is_readable_once_its_answer_begins():
    cache, prompt = caches.AnthropicCache(lambda: 0), Prompt(SONNET, [MARKED_SYSTEM])
    first, second = cache.look_up(prompt), cache.look_up(prompt)
    cache.store(first)
    assert (second.written, cache.look_up(prompt).read) == ({"5m": 2000}, 2000)


def test_diagnostics_name_the_first_part_that_changed():
    first = Prompt(SONNET, [SYSTEM, QUESTION])
    assert caches.AnthropicCache.diagnose(first, Prompt(SONNET, [SYSTEM, QUESTION, ANSWER])) is None
    assert caches.AnthropicCache.diagnose(first, Prompt(SONNET, [SYSTEM, OTHER_QUESTION])) == {
        "cache_miss_reason": {"type": "messages_changed", "cache_missed_input_tokens": 300}
    }


def test_older_gpts_read_in_steps_of_128_from_1024():
    send = opened(caches.OpenAIAutomaticCache, "gpt-5-mini")
    assert send(SYSTEM, QUESTION) == (0, {})
    assert send(SYSTEM, OTHER_QUESTION) == (1920, {})
    assert send(block("system", 1000), QUESTION) == (0, {})
    assert send(SYSTEM, QUESTION, reasoning_effort="high") == (0, {})
    assert send(SYSTEM, QUESTION, tool_choice="none") == (2176, {})


@pytest.mark.parametrize(("retention", "read"), [("in_memory", 0), ("24h", 1920), (None, 1920)])
def test_older_gpts_keep_a_prefix_by_its_retention(retention, read):
    send = opened(caches.OpenAIAutomaticCache, "gpt-5-mini")
    send(SYSTEM, prompt_cache_retention=retention)
    assert send(SYSTEM, prompt_cache_retention=retention, after=12 * MINUTE)[0] == read


def test_newer_gpts_write_at_the_latest_ending_and_at_markers():
    send, marked = opened(caches.OpenAIBreakpointCache, GPT_56), SYSTEM._replace(marker="30m")
    explicit = {"prompt_cache_options": {"mode": "explicit"}}
    assert send(SYSTEM, QUESTION) == send(SYSTEM, OTHER_QUESTION) == (0, {"30m": 2300})
    assert send(SYSTEM, QUESTION, ANSWER, QUESTION) == (2300, {"30m": 350})
    assert send(SYSTEM, QUESTION, **explicit) == (0, {})
    assert send(marked, QUESTION, **explicit) == (0, {"30m": 2000})
    assert send(marked, OTHER_QUESTION, **explicit) == (2000, {})


def test_newer_gpts_charge_a_whole_write_for_twelve_hours_and_do_not_restart_them():
    send, long = opened(caches.OpenAIBreakpointCache, GPT_56), {"prompt_cache_options": {"ttl": "12h"}}
    send(SYSTEM, QUESTION)
    assert send(SYSTEM, QUESTION, **long) == (0, {"12h": 2300})
    assert send(SYSTEM, QUESTION, after=11 * HOUR) == (2300, {})
    assert send(SYSTEM, QUESTION, after=2 * HOUR) == (0, {"30m": 2300})


def test_gemini_reads_nothing_below_its_minimum():
    send = opened(caches.GeminiCache, "gemini-2.5-flash")
    send(SYSTEM, QUESTION)
    assert (send(SYSTEM, OTHER_QUESTION)[0], send(SYSTEM, QUESTION)[0]) == (0, 2240)


def test_deepseek_finds_a_common_prefix_at_the_second_request_and_serves_it_at_the_third():
    send, system = opened(caches.DeepSeekCache, "deepseek-v4-pro"), block("system", 900)
    reads = [send(system, block("user", 50, word=word))[0] for word in ("tea", "jam", "ham")]
    assert reads == [0, 0, 901]


def test_a_provider_that_misses_at_random_does_so_by_its_seed():
    def reads():
        send = opened(caches.OpenAIAutomaticCache, "gpt-5-mini", miss_rate=0.5, seed=3)
        return [send(SYSTEM)[0] for _ in range(40)]

    assert reads() == reads()
    assert 10 < reads().count(0) < 30
