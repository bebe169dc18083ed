"""Run the benchmarks, and print their figures as a Markdown table. Progress goes to standard error."""

import argparse
import importlib
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.figures import Figure, as_markdown, hardware
from benchmarks.workspace import Workspace

PARTS = (
    "startup",
    "baseline",
    "ingest",
    "stages",
    "logs",
    "mlflow",
    "reads",
    "scaling",
    "shapes",
    "commands",
    "reconcile",
    "agent",
    "meter",
    "reading",
    "savings",
    "budgets",
    "llama_cache",
    "postgres",
    "sums",
    "upgrade",
    "clickhouse",
)

# The caller's settings could change what is measured, or send the benchmarks' spans to a real service.
_SETTINGS_PREFIXES = ("SPANLEDGER_", "OTEL_", "TRACELOOP_", "LANGSMITH_", "LANGCHAIN_", "MLFLOW_", "PYTHONDONTWRITE")


def main() -> int:
    """The status is 1 if a part broke or found wrong totals. A missed target is only reported."""
    arguments = _arguments()
    for name in [name for name in os.environ if name.startswith(_SETTINGS_PREFIXES)]:
        del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that servers are stopped and ledgers removed
    heading = hardware()
    figures: dict[str, list[Figure]] = {}
    broken = []
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="spanledger-benchmarks-", dir=arguments.folder) as folder:
        workspace = Workspace(Path(folder), arguments.scale)
        for part in [part for part in PARTS if part in (arguments.names or PARTS)]:
            figures[part] = []
            if not _run_part(part, workspace, figures[part]):
                broken.append(part)

    print(f"{heading} The run took {time.monotonic() - began:.0f} s.\n")
    if arguments.scale != 1:
        print(f"Loads are scaled by {arguments.scale:g}. The targets are meant for full loads.\n")
    print(as_markdown(figures))
    print(f"\nDid not finish: {', '.join(broken)}." if broken else "\nThe totals of every load were right.")
    return 1 if broken else 0


def _run_part(part: str, workspace: Workspace, figures: list[Figure]) -> bool:
    print(f"{part}:", file=sys.stderr)
    began = time.monotonic()
    try:
        for figure in importlib.import_module(f"benchmarks.{part}").measure(workspace):
            figures.append(figure)
            print(f"  {figure.name}: {figure.shown}", file=sys.stderr)
    except Exception:  # the other parts' figures are still worth having
        traceback.print_exc()
        return False
    print(f"  took {time.monotonic() - began:.0f} s", file=sys.stderr)
    return True


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every load; 0.1 makes a quick run")
    parser.add_argument(
        "--folder", type=Path, help="for the SQLite ledgers, where the temporary folder is small or in memory"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in PARTS]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(PARTS)}")
    if not 0 < arguments.scale <= 10:
        parser.error("--scale must be above 0, and at most 10")
    if arguments.folder and not arguments.folder.is_dir():
        parser.error(f"there is no folder {arguments.folder}")
    if sys.platform != "linux":
        parser.error("peak memory is read from /proc, so the benchmarks need Linux")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
