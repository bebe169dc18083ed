"""What the meter makes of single requests: where a change is, what it looks like, and what is no fault."""

import json
import uuid
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spanledger.instrumentation import instrument, run, task
from spanledger.instrumentation._requests.caching import recent
from spanledger.instrumentation._requests.caching.edits import edits_between
from spanledger.instrumentation._requests.exchange import forget_exchanges
from tests.support.prose import prose

RULES = prose(1, 2_000)
SAVED_FOR_EACH_TOKEN = (0.25 - 0.025) / 1e6  # at gpt-5-mini


@pytest.fixture(scope="module")
def tracing(tmp_path_factory, application_exporter):
    yield instrument(database=tmp_path_factory.mktemp("db") / "ledger.db", content=False)
    instrument(database=None).shutdown()


@pytest.fixture
def meter(tracing, exported):
    """`post` sends a request and gives it the answer that it is passed. `findings` are those of the test's run."""
    forget_exchanges()
    run_id = uuid.uuid4().hex

    def post(path, request, answer):
        transport = httpx.MockTransport(lambda _: httpx.Response(200, json={"id": uuid.uuid4().hex, **answer}))
        httpx.Client(transport=transport).post(f"http://127.0.0.1/v1/{path}", json=request)

    def chat(*messages, tokens=3_000, cached=0, said=None, **settings):
        usage = {"prompt_tokens": tokens, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": cached}}
        choice = {"message": said or {"role": "assistant", "content": "Yes."}, "finish_reason": "stop"}
        request = {"model": "gpt-5-mini", "messages": messages, **settings}
        post("chat/completions", request, {"model": request["model"], "choices": [choice], "usage": usage})

    def findings(of=run_id):
        assert tracing.flush()
        return tracing.ledger.savings(of).findings

    with run(run_id):
        yield SimpleNamespace(post=post, chat=chat, findings=findings)


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def asks(call_id, name="look", arguments="{}"):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.mark.parametrize(
    ("first", "second", "looks_like"),
    [
        ("2026-12-31T10:00:01.120Z", "2026-12-31T10:00:02.750Z", "time"),
        ("9:59 PM", "10:01 PM", "time"),
        ("1798711201.5", "1798711207.25", "time"),
        ("31/12/2026", "01/01/2027", "time"),
        ("December 31", "January 1", "time"),
        ("0b9e6f0a-51c2-4d0e-9a57-6d1f0c3e8a11", "0b1d2c7e-83aa-4c61-b0f4-2e9a7c5d1f36", "id"),
        ("9f86d081", "9a2c26b4", "id"),
        ("4812331", "4812377", "id"),
        ("red, green, blue", "green, blue, red", "order"),
    ],
)
def test_a_change_has_its_place_and_its_looks(meter, exported, first, second, looks_like):
    for value in (first, second):
        meter.chat(system(f"Note: {value}. {RULES}"), user(f"Question on {len(value)} {value[::-1]}"))
    (finding,) = meter.findings()
    assert (finding.cause, finding.message, finding.character, finding.looks_like) == (
        "system_changed",
        1,
        7,
        looks_like,
    )
    assert finding.saving_usd == pytest.approx(2_944 * SAVED_FOR_EACH_TOKEN, rel=0.05)
    on_spans = str([dict(span.attributes) for span in exported.get_finished_spans()]).replace("', '", "")
    assert "system_changed" in on_spans
    assert second not in on_spans
    assert RULES[:20] not in on_spans


def test_a_server_that_gives_no_count_of_cached_tokens_has_not_missed(meter):
    for second in range(3):
        request = {"model": "gpt-5-mini", "messages": [system(f"10:00:0{second} {RULES}"), user("Well?")]}
        meter.post("chat/completions", request, {"usage": {"prompt_tokens": 3_000, "completion_tokens": 10}})
    assert meter.findings() == []


def test_two_agents_whose_prompts_differ_by_a_word_are_no_fault(meter):
    for number, language in enumerate(["French", "German"] * 3):
        meter.chat(system(f"Write in {language}. {RULES}"), user(prose(number, 9)), cached=2_944 * (number > 1))
    assert meter.findings() == []


@pytest.mark.parametrize("mended", [RULES, f"It is 00:00:00. {RULES}", f"{RULES} It is 10:00:09."])
def test_the_mend_itself_is_no_fault(meter, mended):
    meter.chat(system(f"It is 10:00:01. {RULES}"), user("One?"))
    with run(later := uuid.uuid4().hex):
        for number in range(5):
            meter.chat(system(mended), user(prose(number, 9)), cached=2_944 * bool(number))
    assert meter.findings(later) == []


@pytest.mark.parametrize("has_a_run_for_each_request", [False, True])
def test_a_fault_is_found_however_requests_are_divided_into_runs(meter, tracing, has_a_run_for_each_request):
    customer = uuid.uuid4().hex
    for number in range(6):
        with run(f"{customer}-{number * has_a_run_for_each_request}"), task(tags={"customer": customer}):
            meter.chat(system(f"It is 10:00:0{number}. {RULES}"), user(prose(number, 9)))
    assert tracing.flush()
    findings = tracing.ledger.savings(where=f"tag:customer={customer}").findings
    assert [(one.cause, one.calls) for one in findings] == [("system_changed", 5)]


@pytest.mark.parametrize(
    "reference",
    [
        lambda name: {"type": "file", "file": {"file_id": f"file-{name}"}},
        lambda name: {"type": "image_url", "image_url": {"url": f"https://example.com/scans/{name}.png"}},
        lambda name: {"type": "document", "source": {"type": "url", "url": f"https://example.com/{name}.pdf"}},
        lambda name: {"fileData": {"mimeType": "application/pdf", "fileUri": f"files/{name}"}},
        lambda name: {"video": {"format": "mp4", "source": {"s3Location": {"uri": f"s3://films/{name}"}}}},
    ],
)
@pytest.mark.parametrize("is_one_file", [False, True])
def test_another_file_is_new_content_and_no_changed_id(meter, reference, is_one_file):
    for number in range(5):
        name, opening = (7, f"It is 10:00:0{number}.") if is_one_file else (uuid.uuid4().hex, "Read this.")
        meter.chat(system(opening), user([reference(name), {"type": "text", "text": RULES}]), tokens=9_000)
    assert [one.looks_like for one in meter.findings()] == (["time"] if is_one_file else [])


def respond(meter, **request):
    usage = {"input_tokens": 9_000, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 0}}
    answer = {"object": "response", "status": "completed", "usage": usage}
    meter.post("responses", {"model": "gpt-5-mini", **request}, answer)


def test_prompts_that_the_seller_fills_in_are_not_compared(meter):
    for number in range(5):
        template = {"id": "pmpt_1", "variables": {"contract": prose(number, 50)}}
        respond(meter, prompt=template, input=f"It is 10:00:0{number}. Sum it up.")
    assert meter.findings() == []


def test_the_same_words_later_in_a_stored_conversation_are_no_repeat(meter):
    with task():
        for _ in range(3):
            respond(meter, conversation="conv_1", input="Go on.")
    assert meter.findings() == []


def test_texts_that_only_join_up_alike_are_no_repeat(meter):
    with task():
        for tokens in ([1, 23], [12, 3]):
            request = {"model": "text-embedding-3-small", "input": tokens}
            meter.post("embeddings", request, {"data": [], "usage": {"prompt_tokens": 1_000}})
    assert meter.findings() == []


@pytest.mark.parametrize(
    ("prompt", "cause", "looks_like"),
    [
        (lambda order: [system("\n".join(f"2026-03-0{n}: {prose(n, 400)}" for n in order))], "system_changed", "order"),
        (lambda order: [system(f"It is 10:{order[0]}0:{order[-1]}0. {RULES}")], "system_changed", "time"),
        (
            lambda order: [system("".join(f"At 10:{n:02}:0{order[0]}: {prose(n, 100)}" for n in range(20)))],
            "system_changed",
            "time",
        ),
        (
            lambda order: [one for n in order for one in (user(prose(n, 400)), {"role": "assistant", "content": "No"})],
            "history_changed",
            "order",
        ),
    ],
    ids=["dated sections", "a time with the same digits", "many times", "examples as messages"],
)
def test_a_prefix_that_is_only_shuffled_or_stamped_is_regained_whole(meter, prompt, cause, looks_like):
    for order in ([1, 2, 3, 4, 5], [5, 4, 3, 2, 1]):
        meter.chat(*prompt(order), user(prose(str(order), 9)))
    (finding,) = meter.findings()
    assert (finding.cause, finding.looks_like) == (cause, looks_like)
    assert finding.saving_usd == pytest.approx(2_944 * SAVED_FOR_EACH_TOKEN, rel=0.05)


@pytest.mark.parametrize("template", ["It is {time}. {own} {common}", "{common} {own} It is {time}. {common}"])
def test_agents_that_take_turns_and_share_some_text_each_show_their_fault(meter, template):
    for number in range(6):
        text = template.format(time=f"10:00:0{number}", own=prose(number % 2, 1_500), common=prose(7, 200))
        cached = 2_560 if number > 1 and not text.startswith("It is") else 0
        meter.chat(system(text), user(prose(number + 9, 9)), cached=cached)
    assert [(one.cause, one.calls) for one in meter.findings()] == [("system_changed", 4)]


def test_a_window_that_slides_over_messages_that_look_alike_is_a_compaction(meter):
    history = []
    with task():
        for step in range(12):
            said = asks(uuid.uuid4().hex, arguments=json.dumps({"page": step}))
            meter.chat(*history[-8:] or [user("Go.")], said=said, tokens=12_000)
            history += [said, result(said["tool_calls"][0]["id"], f"Page {step:06}. {RULES}")]
    assert meter.findings() == []


def test_only_a_task_can_repeat_a_request(meter):
    for _ in range(2):
        with task():
            meter.chat(user("Well?"), tokens=20)
    with task():
        for seed in (1, 2, 2):
            meter.chat(user("Well?"), tokens=20, seed=seed)
    assert [(one.cause, one.calls) for one in meter.findings()] == [("repeated_request", 1)]


def test_the_same_embedding_twice_is_a_repeat(meter):
    request = {"model": "text-embedding-3-small", "input": ["tea"]}
    with task():
        for _ in range(2):
            meter.post("embeddings", request, {"data": [], "usage": {"prompt_tokens": 1_000_000}})
    assert [(one.cause, one.saving_usd) for one in meter.findings()] == [("repeated_request", pytest.approx(0.02))]


def screenshot(data):
    return [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}]


@pytest.mark.parametrize(
    ("arguments", "results", "is_repeat"),
    [
        (["{}", "{}"], ["12 tins", "12 tins"], True),
        (["{}", "{}"], ["12 tins", "11 tins"], False),
        ([json.dumps({"text": RULES + end}) for end in "ab"], ["Saved.", "Saved."], False),
        (["{}", "{}"], [screenshot("AAAA"), screenshot("BBBB")], False),
    ],
    ids=["the same", "another result", "other long arguments", "pictures"],
)
def test_a_tool_call_is_a_repeat_only_if_all_of_it_is_the_same(meter, arguments, results, is_repeat):
    history = [user("Go.")]
    with task():
        for step in range(2):
            meter.chat(*history, said=(said := asks(f"c{step}", arguments=arguments[step])), tokens=100 * (step + 1))
            history += [said, result(f"c{step}", results[step])]
        meter.chat(*history, tokens=300)
    # Without the repeat, the second call would have given the third's answer.
    expected = [("look", pytest.approx((300 * 0.25 + 10 * 2) / 1e6))]
    assert [(one.tool, one.saving_usd) for one in meter.findings()] == expected * is_repeat


def test_another_agent_of_the_task_may_call_the_same_tool(meter):
    with task():
        for name in ("Plan.", "Check."):
            meter.chat(system(name), user("Go."), said=asks(name), tokens=100)
            meter.chat(system(name), user("Go."), asks(name), result(name, "12 tins"), tokens=200)
    assert meter.findings() == []


@pytest.mark.parametrize(
    ("reason", "cause"),
    [("tools_changed", "tools_changed"), ("messages_changed", "history_changed"), ("model_changed", None)],
)
def test_anthropics_diagnostics_name_a_change_from_a_request_of_another_process(meter, reason, cause):
    request = {"model": "claude-sonnet-4-5", "cache_control": {"type": "ephemeral"}, "messages": [user(RULES)]}
    usage = {"input_tokens": 3, "cache_creation_input_tokens": 9_000, "cache_read_input_tokens": 0, "output_tokens": 5}
    diagnostics = {"cache_miss_reason": {"type": reason, "cache_missed_input_tokens": 8_000}}
    meter.post("messages", request, {"type": "message", "usage": usage, "diagnostics": diagnostics})
    expected = [(cause, True, pytest.approx(8_000 * (3.75 - 0.3) / 1e6))] * bool(cause)
    assert [(one.cause, one.stated_by_provider, one.saving_usd) for one in meter.findings()] == expected


def test_a_handoff_is_no_fault_though_the_provider_calls_it_a_change(meter):
    usage = {"input_tokens": 3, "cache_creation_input_tokens": 9_000, "cache_read_input_tokens": 0, "output_tokens": 5}
    for number, reason in enumerate([None, {"type": "system_changed", "cache_missed_input_tokens": 8_000}]):
        request = {"model": "claude-sonnet-4-5", "cache_control": {"type": "ephemeral"}, "system": prose(number, 2_000)}
        answer = {"type": "message", "usage": usage, "diagnostics": {"cache_miss_reason": reason}}
        meter.post("messages", {**request, "messages": [user("Go.")]}, answer)
    assert meter.findings() == []


@pytest.mark.parametrize(("reason", "setting"), [("verbosity_changed", "text.verbosity"), ("context_compacted", None)])
def test_openais_diagnostics_name_the_setting(meter, reason, setting):
    usage = {"input_tokens": 9_000, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 0}}
    diagnostics = {"type": "cache_miss", "reason": reason, "cache_missed_tokens": 8_000}
    answer = {"object": "response", "status": "completed", "usage": usage, "prompt_cache_diagnostics": diagnostics}
    meter.post("responses", {"model": "gpt-5.6-terra", "input": RULES}, answer)
    assert [one.setting for one in meter.findings()] == [setting] * bool(setting)


def test_the_memory_of_prompts_is_bounded(meter, monkeypatch):
    monkeypatch.setattr(recent, "MAX_BYTES", 5 * len(RULES))
    for number in range(20):
        meter.chat(system(prose(number, 2_000)), user("Well?"))
    held = {one for index in (recent.recent._readable, recent.recent._under_way) for one in index.values()}
    assert 0 < sum(one.prompt.length for one in held) <= 5 * len(RULES)


def test_the_memory_of_prompts_is_bounded_with_all_that_they_keep_alive(meter, monkeypatch):
    monkeypatch.setattr(recent, "MAX_BYTES", 5 * len(RULES))
    for number in range(20):
        meter.chat(system(prose(number, 9)), user("Well?"), prediction={"type": "content", "content": RULES})
    held = {one for index in (recent.recent._readable, recent.recent._under_way) for one in index.values()}
    assert 0 < len(held) <= 5


@given(st.lists(st.tuples(st.integers(0, 3_000), st.integers(0, 900), st.text("abc 12", max_size=40)), max_size=15))
def test_the_edits_turn_the_old_text_into_the_new(splices):
    old = new = RULES[:3_000]
    for at, length, text in splices:
        new = new[:at] + text + new[at + length :]
    rebuilt, reached = "", 0
    for edit in edits_between(old, new, 600):
        rebuilt, reached = rebuilt + old[reached : edit.old_start] + new[edit.start : edit.end], edit.old_end
    assert rebuilt + old[reached:] == new
