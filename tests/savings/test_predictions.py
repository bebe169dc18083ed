"""Predicted savings against real ones: the difference between the provider's bills with a fault and without it.

With `-s`, each case prints both.
"""

import functools

import pytest

from spanledger.instrumentation import instrument
from tests.support import workloads
from tests.support.caching_provider import CachingProvider
from tests.support.prefix_caches import HOUR, MINUTE
from tests.support.workloads import FAULTS, Workload, perform

TOLERANCE = 0.15
NEGLIGIBLE_SHARE = 0.03
CLEAR_SHARE = 0.10

AGENT = Workload(conversations=3, files=3)
LONG_AGENT = Workload(conversations=2, files=6, file_words=600)
SHORT_TASKS = Workload(conversations=6, files=1, file_words=120)
CHAT = Workload(conversations=2, turns=6, question_words=300, turn_is_task=True)
DOCUMENTS = Workload(conversations=10, question_words=400, marks=("prefix",))
LONG_DOCUMENTS = DOCUMENTS.but(question_words=3000)
SLOW_CHAT = CHAT.but(conversations=1, turns=8, pause_s=12 * MINUTE)
CROWD = Workload(conversations=20, files=2, at_once=True)
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 8000}}

WORKLOADS = {
    "agent": AGENT,
    "streamed_agent": AGENT.but(streamed=True),
    "diagnosed_agent": LONG_AGENT.but(asks_diagnostics=True),
    "long_agent": LONG_AGENT,
    "thinking_agent": LONG_AGENT.but(settings=THINKING),
    "reasoning_agent": LONG_AGENT.but(settings={"reasoning_effort": "medium"}),
    "keyed_agent": AGENT.but(settings={"prompt_cache_key": "shop"}),
    "short_tasks": SHORT_TASKS,
    "keyed_short_tasks": SHORT_TASKS.but(settings={"prompt_cache_key": "shop"}),
    "several_agents": Workload(conversations=6, files=2, agents=3),
    "chat": CHAT,
    "chat_in_one_task": CHAT.but(turn_is_task=False),
    "chat_kept_1h": SLOW_CHAT.but(lifetime="1h"),
    "chat_kept_12h": SLOW_CHAT.but(lifetime="12h", pause_s=45 * MINUTE),
    "chat_kept_24h": SLOW_CHAT.but(lifetime="24h"),
    "documents": DOCUMENTS,
    "documents_kept_1h": DOCUMENTS.but(lifetime="1h", pause_s=12 * MINUTE),
    "long_documents": LONG_DOCUMENTS,
    "rare_documents": DOCUMENTS.but(conversations=6, pause_s=2 * HOUR, marks=()),
    "crowd": CROWD,
    "long_crowd": CROWD.but(files=3, file_words=900),
    "first_requests_at_once": DOCUMENTS.but(conversations=20, at_once=True, marks=()),
    "single_request": DOCUMENTS.but(conversations=1, marks=()),
    "unrelated_prompts": DOCUMENTS.but(agents=10, marks=()),
    "retrieval": DOCUMENTS.but(question_words=20, edits=(workloads.retrieve_passages,)),
    "retrieval_into_system": DOCUMENTS.but(question_words=20, edits=(workloads.retrieve_into_system,)),
    "handoff": Workload(conversations=3, files=5, edits=(workloads.hand_off,)),
    "summaries": CHAT.but(conversations=1, turns=14, edits=(workloads.summarise_every_five_turns,)),
    "cleared_results": LONG_AGENT.but(conversations=1, files=11, edits=(workloads.clear_results_in_fours,)),
    "sliding_window": CHAT.but(
        conversations=1, turns=16, question_words=100, marks=("prefix",), edits=(workloads.keep_three_turns,)
    ),
    "small_prompts": DOCUMENTS.but(
        system_words=300, question_words=100, marks=(), edits=(workloads.time_opens_system,)
    ),
    "below_4096_tokens": DOCUMENTS.but(marks=(), edits=(workloads.time_opens_system,)),
    "random_misses": AGENT.but(conversations=5, miss_rate=0.3),
    "only_misses": AGENT.but(miss_rate=1),
}

# Faults, workload, sellers. A seller with a star is in the default selection.
PLANTED = """
time_opens_system               agent               anthropic* gpt5* gpt56* gemini* deepseek* bedrock gpt4
time_opens_system               agent               gpt5_chained langchain_gpt5* langchain_anthropic
time_opens_system               streamed_agent      anthropic gpt5 gpt56 gemini langchain_gpt5
time_opens_system               documents           anthropic gpt5_responses gpt56_chat deepseek
time_opens_system               chat                anthropic gpt5
time_opens_system               several_agents      gpt5
time_opens_system               crowd               anthropic* gpt5
time_opens_system               diagnosed_agent     anthropic gpt56
time_ends_system                long_agent          anthropic gpt5* gemini
time_ends_system                documents           anthropic gpt56
task_time_opens_system          short_tasks         anthropic gpt5* gemini
task_time_ends_system           short_tasks         anthropic gpt56
request_id_inside_system        agent               anthropic gpt5_responses
tools_shuffled                  agent               anthropic* gpt5 gpt56 gemini deepseek langchain_anthropic
tools_shuffled                  crowd               gpt5
tools_shuffled_for_each_task    short_tasks         anthropic gpt5
id_in_tool_description          agent               gpt5 bedrock gpt5_chained
time_in_first_message           long_agent          anthropic* gpt5 gpt56 gemini deepseek langchain_gpt5
time_in_first_message           chat                anthropic gpt5
time_in_first_message           long_crowd          anthropic
time_in_first_message           diagnosed_agent     anthropic
reminder_opens_last_message     long_agent          gpt5 anthropic
reminder_ends_last_message      long_agent          anthropic gpt56*
reminder_ends_last_message      chat                anthropic
reminder_follows_last_message   long_agent          anthropic gpt56
old_tool_input_reordered        long_agent          anthropic* gpt5
thinking_budget_shrinks         thinking_agent      anthropic* bedrock
parallel_tools_alternate        long_agent          anthropic
effort_varies                   reasoning_agent     gpt5* gpt56
cache_key_for_each_request      keyed_agent         gpt5 gpt56*
cache_key_for_each_task         keyed_short_tasks   gpt56
no_markers                      agent               anthropic* bedrock gpt56 langchain_anthropic
no_markers                      documents           anthropic gpt56_chat
no_markers                      chat                anthropic
no_markers                      crowd               anthropic
history_unmarked                long_agent          anthropic*
prefix_unmarked                 documents           anthropic gpt56
documents_marked                long_documents      anthropic* gpt56
rare_prefix_marked              rare_documents      anthropic
default_lifetime                chat_kept_1h        anthropic* bedrock
default_lifetime                documents_kept_1h   anthropic
default_lifetime                chat_kept_12h       gpt56
kept_in_memory                  chat_kept_24h       gpt5*
sent_twice                      agent               anthropic gpt5 gemini
sent_twice                      documents           gpt5* anthropic langchain_gpt5
files_read_again                agent               anthropic* gpt5 gemini gpt5_chained langchain_gpt5

time_opens_system+tools_shuffled                agent           anthropic gpt5*
time_opens_system+no_markers                    agent           anthropic*
time_ends_system+time_in_first_message          long_agent      gpt5
task_time_opens_system+time_in_first_message    long_agent      anthropic
time_opens_system+sent_twice                    documents       gpt5 anthropic
time_opens_system+default_lifetime              chat_kept_1h    anthropic
tools_shuffled+files_read_again                 agent           gpt5
no_markers+files_read_again                     agent           anthropic
cache_key_for_each_request+time_opens_system    keyed_agent     gpt56
"""

# Workload, sellers. The mended form of each case above is checked as well.
ORDINARY = """
documents               gemini gpt5
long_documents          gpt5 deepseek
chat_in_one_task        anthropic gpt56 gemini deepseek gpt5_chained
retrieval               anthropic* gpt5* gpt56 gemini deepseek
retrieval_into_system   gpt5 gemini
several_agents          anthropic* gpt56 deepseek
unrelated_prompts       anthropic gpt5
handoff                 anthropic gpt5* gpt56
small_prompts           anthropic* gpt5 gpt56 gemini
below_4096_tokens       haiku
summaries               anthropic* gpt5 gpt56
cleared_results         anthropic gpt5* gpt56
sliding_window          anthropic gpt5 deepseek
random_misses           gpt5* gemini deepseek anthropic
only_misses             gpt5 gemini
single_request          anthropic* gpt5 gpt56
first_requests_at_once  anthropic* gpt5 gpt56
"""


def cases(table, columns):
    for row in filter(None, map(str.split, table.splitlines())):
        for seller in row[columns:]:
            values = *row[:columns], seller.removesuffix("*")
            yield pytest.param(*values, id="-".join(values), marks=() if "*" in seller else pytest.mark.programs)


@pytest.fixture(scope="module")
def tracing(tmp_path_factory, application_exporter):
    """One ledger for the whole file. Text is off, since the findings must not need it."""
    yield instrument(database=tmp_path_factory.mktemp("db") / "ledger.db", content=False)
    instrument(database=None).shutdown()


@pytest.fixture(scope="module")
def provider():
    with CachingProvider() as one:
        yield one


@pytest.fixture(scope="module")
def examine(tracing, provider, application_exporter):
    """Runs a workload, and returns the provider's bill and the ledger's savings.

    All runs go to one address with the same inputs, so the meter must not hold one run against another.
    """

    def examine(workload, seller):
        outcome = perform(workload, seller, provider)
        assert tracing.flush()
        application_exporter.clear()
        bill = pytest.approx(outcome.bill_usd, abs=1e-6)
        assert tracing.ledger.run_summary(outcome.run_id).estimated_cost_usd == bill
        savings = tracing.ledger.savings(outcome.run_id)
        assert (savings.cost_usd, savings.examined_cost_usd) == (bill, bill)
        return outcome.bill_usd, savings

    return examine


@pytest.fixture(scope="module")
def examine_sound(examine):
    """Many faults share one mended form, which is run once."""
    return functools.cache(lambda name, seller: examine(WORKLOADS[name], seller))


def describe(savings):
    return ", ".join(f"{one.cause} ${one.saving_usd:.5f} in {one.calls} calls" for one in savings.findings) or "nothing"


@pytest.mark.parametrize(("faults", "workload", "seller"), [*cases(PLANTED, 2)])
def test_the_predicted_saving_comes_true(examine, examine_sound, faults, workload, seller):
    planted = [FAULTS[name] for name in faults.split("+")]
    bill_usd, savings = examine(WORKLOADS[workload].having(*planted), seller)
    mended_bill_usd, mended_savings = examine_sound(workload, seller)
    real_usd = bill_usd - mended_bill_usd
    print(
        f"\n{faults}-{workload}-{seller}: predicted ${savings.saving_usd:.5f}, real ${real_usd:.5f}"
        f" ({real_usd / bill_usd:.0%} of the bill). Found {describe(savings)}. Mended: {describe(mended_savings)}."
    )

    assert real_usd > CLEAR_SHARE * bill_usd, "the fault costs too little to judge a prediction by"
    assert savings.findings
    assert savings.findings[0].cause in {cause for fault in planted for cause in fault.causes}, describe(savings)
    assert savings.findings[0].advice
    assert savings.saving_usd == pytest.approx(real_usd, rel=TOLERANCE), describe(savings)
    assert mended_savings.saving_usd < NEGLIGIBLE_SHARE * mended_bill_usd, describe(mended_savings)


@pytest.mark.parametrize(("workload", "seller"), [*cases(ORDINARY, 1)])
def test_ordinary_work_has_next_to_nothing_to_save(examine_sound, workload, seller):
    bill_usd, savings = examine_sound(workload, seller)
    print(f"\n{workload}-{seller}: of ${bill_usd:.5f}, found {describe(savings)}.")

    assert savings.saving_usd < NEGLIGIBLE_SHARE * bill_usd, describe(savings)
