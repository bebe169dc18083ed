"""The README's example, run as it stands."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.provider import MockProvider, Reply, ToolCall, Usage
from tests.support.terminal import run_command

README = (Path(__file__).parents[2] / "README.md").read_text()


def test_its_task_shows_the_steps_and_the_tools_cost(tmp_path, capfd, monkeypatch):
    example, shown = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", README, re.DOTALL).groups()
    script = [
        Reply(tool_calls=(ToolCall("get_weather", {"city": "Lisbon"}),), usage=Usage(60, 20)),
        Reply("Start at the castle.", usage=Usage(1080, 150)),
    ]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
    with MockProvider(script) as provider:
        environment = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": "none"}
        printed = subprocess.check_output([sys.executable, "-c", example], env=environment, text=True, timeout=120)
    output = run_command(capfd, monkeypatch, *printed.split()[1:]).out

    def words_of(text):
        return [re.sub(r"≤ [\d,.]+ m?s", "≤", line).split() for line in text.splitlines()]

    assert [line for line in words_of(shown) if line not in words_of(output)] == [], output
    assert f"${1000 * 0.25 / 1e6:.6f}" in shown  # the result added 1,080 - 60 - 20 tokens
