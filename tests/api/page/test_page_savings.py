"""From a run to its savings, a finding's tasks, and the step where the cache broke."""

import pytest

from tests.support.reviewed import changed, refused, reviewed
from tests.support.spans import chat, request, task, tool

pytestmark = pytest.mark.programs

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def site(new_server):
    slow, again, sound = task("slow.py"), task("again.py"), task("sound.py")
    repeat = {"repeat": {"cause": "repeated_tool_call", "is_needless": True, "tool": MARKUP, "asking_output": 100}}
    spans = [
        *(
            slow,
            reviewed(slow, 10),
            reviewed(slow, 20, review=changed(8_000)),
            reviewed(slow, 30, review=changed(8_000)),
        ),
        *(again, reviewed(again, 10, (6_000, 100)), tool(again, 20, 30), reviewed(again, 40, review=repeat)),
        *(sound, reviewed(sound), refused(sound, 30)),
    ]
    with new_server() as server:
        server.send(request(*spans))
        server.send(request(chat(), run="unread"))
        yield server


def test_a_bar_leads_to_its_tasks_and_their_steps(show, browser):
    show("?run=r")
    assert "System changed $0.003600" in browser.text("#saving")
    assert "1 more failed (1 with HTTP 429)" in browser.figures()["Model calls"][1]
    browser.click(".facts a[href*=savings]")
    assert browser.figures()["Could be saved"] == ("$0.006300", "41.4% of the cost")
    assert browser.texts(".finding") == ["System changed $0.003600 23.7%", "Repeated tool call $0.002700 17.8%"]
    first, second = browser.run("return [...document.querySelectorAll('.track span')].map((x) => x.offsetWidth)")
    assert second / first == pytest.approx(0.75, abs=0.02)
    assert f"A task calls {MARKUP} again" in browser.text("#findings")
    assert browser.rows("#tools", "Tool", "Calls") == [("search", "1")]
    assert browser.rows("#failures", "What", "Count") == [("Failed calls: HTTP 429", "1")]
    browser.click(".finding")
    assert browser.rows("#tasks", "Task") == [("slow.py",)]
    browser.follow("slow.py")
    assert browser.attributes(".steps li:has(.step-finding)", "id") == ["step-2", "step-3"]
    assert "It could have read 8,000 more tokens" in browser.text(".step-finding")


def test_the_form_asks_what_if_and_keeps_the_filters(show, browser):
    show("?savings&run=r")
    browser.find("[name=as_model]").send_keys("gpt-5")
    browser.choose("[name=as_tier]", "batch")
    browser.follow("Show")
    assert browser.rows("#alternatives", "Model", "Tier", "Cost", "Change") == [
        ("gpt-5", "batch", "$0.0380", "+150.0%")
    ]
    assert "Quality and token counts may differ" in browser.text("#alternatives")
    assert "where=run=r" in browser.driver.current_url


def test_spend_that_was_not_examined_has_an_unknown_saving(show, browser):
    show("?savings&run=unread")
    assert browser.figures()["Could be saved"] == ("unknown", "nothing was examined")
    assert "could be examined" in browser.text("#findings")


def test_the_api_refuses_a_bad_what_if_and_takes_a_gate(site):
    assert site.get("/api/savings", run_id="r", max_waste=50)["gate"] == {"passed": True, "reasons": []}
    assert site.http.get("/api/savings?as_tier=cheap").status_code == 422
