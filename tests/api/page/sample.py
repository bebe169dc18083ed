"""The spans behind the page's tests. Expected figures are worked out from PRICES.

Tasks that tie on cost begin at different times, or their order would depend on generated ids.
"""

import json
from urllib.parse import quote

from tests.support.spans import agent, chat, task, tool

PRICES = """
[models.big]
input_mtok = 10
cache_read_mtok = 1
output_mtok = 100
[models.small]
input_mtok = 1
output_mtok = 10
"""
DAY = 86_400_000
CACHED = "gen_ai.usage.cache_read.input_tokens"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b></pre><script>alert(2)</script>"
ODD_ID = f"夜/a b?c#d&e=%2F+{MARKUP}"
LONG_TEXT = "word " * 200 + "the end"


def says(role, text):
    return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])


def small(parent, start, end, tokens=(1000, 100), more=None, **options):
    """By default $0.001 in and $0.001 out."""
    return chat(parent, start, end, tokens, model="small", more={CACHED: 0, **(more or {})}, **options)


def monday():
    """$0.10 for dear.py, $0.004 for lead.py and $0.002 for each of two failures."""
    dear = task("dear.py", 0, 3000, more={"spanledger.tag.team": "core"})
    question = {"gen_ai.input.messages": says("user", "Summarise dear.py"), CACHED: 0}
    first = chat(dear, 10, 500, (2000, 100), model="big", id="first", more=question)  # 0.02 + 0.01
    answer = {"gen_ai.output.messages": says("assistant", LONG_TEXT), CACHED: 2000}
    lead = task("lead.py", 100, 1100)
    delegation = tool(lead, 300, 900, "delegate", id="call-1")
    researcher = agent(delegation, 310, 890, "researcher")
    failed = [task(f"bad{n}.py", 200 + n, 700, error=f"no row {n}", more={"error.type": "KeyError"}) for n in (1, 2)]
    return [
        *(dear, first, chat(first, 11, 499, (2000, 100), model="big", id="first", scope="sdk", more={CACHED: 0})),
        tool(dear, 600, 800, "read_file", more={"gen_ai.tool.call.result": "print(1)"}),
        chat(dear, 900, 2000, (6000, 280), model="big", more=answer),  # 0.04 + 0.002 + 0.028
        *(lead, small(lead, 110, 200), delegation, researcher, small(researcher, 320, 800)),
        *(span for one in failed for span in (one, small(one, 210, 300))),
    ]


def tuesday():
    dear = task("dear.py", DAY, DAY + 1000)
    return [dear, chat(dear, DAY + 10, DAY + 20, (10_000, 1200), model="big", more={CACHED: 0})]  # 0.10 + 0.12


def with_gaps():
    """One priced call, one without usage and one without a price."""
    names = ("priced", "silent", "unpriced")
    priced, silent, unpriced = (task(name, -DAY - 3 + n, -DAY + 100) for n, name in enumerate(names))
    return [
        *(priced, small(priced, -DAY, -DAY + 10)),
        *(silent, chat(silent, -DAY, -DAY + 10, (None, None), model="big")),
        *(unpriced, chat(unpriced, -DAY, -DAY + 10, (70, 7), model="home-made")),
    ]


def with_markup():
    at, tags = -2 * DAY, {"error.type": MARKUP, "spanledger.tag.note": MARKUP}
    turn = task(MARKUP + "x" * 300, at, at + 100, session=ODD_ID, error=MARKUP, more=tags)
    texts = {"gen_ai.input.messages": says("user", MARKUP), "gen_ai.agent.name": MARKUP}
    return [
        turn,
        chat(turn, at + 1, at + 10, model=MARKUP, more=texts),
        tool(turn, at + 20, at + 30, MARKUP, error=MARKUP, more={"gen_ai.tool.call.result": MARKUP}),
    ]


def conversation():
    at, mode = -3 * DAY, {"spanledger.tool_invocation_mode": "dual_agent"}
    quick = task(None, at, at + 400, session="talk", more=mode)
    slow = task(None, at + 1000, at + 3500, session="talk", more=mode)
    fallback = {"gen_ai.agent.name": "kernel", "spanledger.call_kind": "argument_fallback"}
    return [
        *(quick, small(quick, at + 10, at + 310, more={"gen_ai.response.time_to_first_chunk": 0.12})),
        *(slow, small(slow, at + 1010, at + 1510, (3000, 100)), small(slow, at + 1600, at + 1800, more=fallback)),
        tool(slow, at + 2000, at + 2200, "search", more={"gen_ai.agent.name": "kernel"}),
    ]


def first_task(server, run):
    return server.get(f"/api/runs/{quote(run, safe='')}/usage")["items"][0]
