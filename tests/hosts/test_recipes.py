"""The chat service under real uvicorn, and the recipes as the manual prints them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from tests.support.budgets import set_budget
from tests.support.programs import PATIENCE_S, ROOT, eventually
from tests.support.provider import Reply, Usage
from tests.support.server import free_port

pytestmark = pytest.mark.programs

CENT = Usage(8_000, 4_000)  # at gpt-5-mini's $0.25 and $2 per million
CLIENT = "import openai\nclient = openai.OpenAI()\n"


@pytest.fixture
def model(provider):
    return {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": "none"}


def code_under(heading):
    section = (ROOT / "docs/record/python.md").read_text().split(f"# {heading}\n")[1].split("\n##")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def chat_service(start, model):
    """Returns the server's process, a function that says something in a chat, and the address."""
    port = free_port()
    server = start("uvicorn", "examples.chat_service:app", "--host", "127.0.0.1", "--port", port, env=model)

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/openapi.json")

    def say(user, customer):
        headers = {"X-User": user, "X-Customer": customer}
        return httpx.post(f"http://127.0.0.1:{port}/chats/1", json={"text": "Oolong?"}, headers=headers, timeout=60)

    eventually(is_up)
    return server, say, f"http://127.0.0.1:{port}"


def test_the_chat_service_caps_each_customer(start, provider, model, store):
    provider.add(*(Reply("Yes.", usage=CENT) for _ in range(4)))
    set_budget(store, 0.01, each="tag:customer")
    server, say, url = chat_service(start, model)
    assert httpx.get(f"{url}/balance", headers={"X-Customer": "acme"}).json()["remaining_usd"] == 0.01
    first, stopped, other = say("ada", "acme"), say("ann", "acme"), say("bob", "bolt")
    assert [one.status_code for one in (first, stopped, other)] == [200, 402, 200]
    next_month = (datetime.now(UTC).replace(day=1) + timedelta(32)).replace(day=1)
    assert stopped.json()["resets_at"] == f"{next_month:%Y-%m-%d}T00:00:00+00:00"
    assert stopped.headers["Retry-After"] == f"{next_month:%a, %d %b %Y} 00:00:00 GMT"
    server.terminate()
    assert "Traceback" not in server.communicate(timeout=PATIENCE_S)[1]
    assert len(provider.bill) == 2


def test_the_chat_service_files_all_spend_under_its_customer_and_user(start, provider, model, ledger):
    dear = Usage(8_000, 249_000)
    provider.add(*(Reply("A title", usage=CENT, when="a title") for _ in range(2)))
    provider.add(Reply("A dozen boxes.", usage=CENT), Reply("Yes.", usage=dear), Reply("No.", usage=CENT))
    server, say, _ = chat_service(start, model)
    assert say("ada", "acme").text == "A dozen boxes."
    eventually(lambda: ledger.usage().total.llm_step_count == 2)
    assert [say("ada", "acme").status_code for _ in range(2)] == [200, 402]
    assert say("bob", "bolt").text == "No."
    server.terminate()
    assert "Traceback" not in server.communicate(timeout=PATIENCE_S)[1]
    usage = ledger.usage(["tag:customer", "user", "tag:feature"])
    spend = {tuple(item.keys.values()): item.estimated_cost_usd for item in usage.items}
    assert spend == {("acme", "ada", "chat"): 0.52, ("bolt", "bob", "chat"): 0.02}
    assert usage.total.complete
    assert [row.diagnostic_code for row in ledger.run_usage("r").items] == [None, None, "budget_exceeded", None]


TESTS = """
import pytest
def ask(): client.chat.completions.create(model="gpt-5-mini", messages=[{"role": "user", "content": "Oolong?"}])
def test_passes(): ask()
def test_fails(): ask(); assert False
def test_skips(): pytest.skip("not today")
def test_runs_away():
    for _ in range(100): ask()
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_the_pytest_recipe(start, provider, model, ledger, tmp_path, workers):
    provider.add(*(Reply("Yes.", usage=CENT) for _ in range(30)))
    (tmp_path / "conftest.py").write_text(*code_under("pytest"))
    (tmp_path / "test_shop.py").write_text(CLIENT + TESTS)
    options = ("-q", "-n", workers, "-c", "/dev/null", "-p", "no:cacheprovider", "--rootdir", tmp_path)
    output = start("pytest", tmp_path, *options, "--confcutdir", tmp_path, env=model).communicate(timeout=180)[0]
    assert "2 failed, 1 passed, 1 skipped" in output
    rows = {row.subject_path: (row.status, row.estimated_cost_usd) for row in ledger.run_usage("r").items}
    assert rows == {
        "test_shop.py::test_passes": ("completed", 0.01),
        "test_shop.py::test_fails": ("failed", 0.01),
        "test_shop.py::test_skips": ("skipped", 0),
        "test_shop.py::test_runs_away": ("failed", 0.25),
    }
    assert ledger.run_summary("r").complete


def test_the_notebook_recipe(start, provider, model, tmp_path):
    provider.add(Reply("Yes.", usage=CENT))
    first, *rest = code_under("Notebooks")
    cells = [first, CLIENT, first, *rest, "print([call['estimated_cost_usd'] for call in calls])"]
    (tmp_path / "cells.py").write_text("\n".join(cells))
    output = start("cells", env=model | {"PYTHONPATH": str(tmp_path)}).communicate(timeout=PATIENCE_S)
    assert output == ("0.01\n[0.01]\n", "")
