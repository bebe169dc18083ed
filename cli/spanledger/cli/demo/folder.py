"""The folder that the agent may see, and a sample to fill it."""

import os
from pathlib import Path

from spanledger.cli.demo.scripted_provider import LOOP_MARK, REFUSE_MARK
from spanledger.ledger.text import storable

MAX_READ_CHARS = 20_000
MAX_LISTED = 200

_IGNORED = ("__pycache__", "node_modules")

MAX_COST_USD = 0.005
"""For each file, when the scripted provider answers. Only the loop reaches it."""


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def files(self) -> list[str]:
        found = []
        for parent, folders, names in os.walk(self.root):
            folders[:] = filter(_is_visible, folders)
            found += [Path(parent, name).relative_to(self.root).as_posix() for name in names if _is_visible(name)]
        return sorted(found)

    def reason_to_skip(self, path: str) -> str | None:
        file = self._inside(path)
        if file is None:
            return "a link that leaves the folder"
        if not file.is_file():
            return "not a regular file"
        text = _read(file)
        return "binary" if "\0" in text or text.count("\ufffd") * 10 > len(text) else None if text.strip() else "empty"

    def list_folder(self, path: str = ".") -> str:
        """List the entries of a folder. The path is relative to the project's root."""
        folder = self._inside(path)
        if folder is None or not folder.is_dir():
            return f"Error: the project has no folder {path!r}."
        entries = sorted(entry for entry in folder.iterdir() if _is_visible(entry.name))
        return storable("\n".join(entry.name + "/" * entry.is_dir() for entry in entries[:MAX_LISTED]))

    def read_file(self, path: str) -> str:
        """Read the first 20,000 characters of a text file. The path is relative to the project's root."""
        file = self._inside(path)
        return _read(file) if file and file.is_file() else f"Error: the project has no file {path!r}."

    def _inside(self, path: str) -> Path | None:
        """Links are followed first. Hidden files are off limits too, since `.env` and `.git` hold secrets."""
        try:
            target = (self.root / path).resolve()
            return target if all(map(_is_visible, target.relative_to(self.root).parts)) else None
        except (OSError, ValueError, RuntimeError):
            return None


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _IGNORED


def _read(file: Path) -> str:
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        return text.read(MAX_READ_CHARS)


def write_sample(root: Path) -> Path:
    """A small project, with one of each outcome."""
    handlers = "".join(f"def handle_{n}(order):\n    return order.total * {n}\n\n\n" for n in range(60))
    files = {
        "README.md": "# Corner shop\n\nTakes orders and keeps stock.\n",
        "shop/__init__.py": "",
        "shop/orders.py": f'"""Orders and their totals."""\n\n\n{handlers}',
        "shop/stock.py": '"""What is on the shelves."""\n\nSTOCK = {"tea": 12, "rice": 40}\n',
        "data/prices.csv": "item,cents\n" + "".join(f"item-{n},{100 + 7 * n}\n" for n in range(900)),
        "data/logo.png": "\x89PNG\0\0\0\r",
        "docs/deploy.md": "# Deploying\n\n" + "Build the image, then restart one server at a time.\n" * 30,
        "docs/faq.md": f"{LOOP_MARK}\n" + "Where is the answer? See the next question.\n" * 400,
        "docs/history.md": f"{REFUSE_MARK}\nThe scripted provider refuses to go on with this file.\n",
    }
    for path, text in files.items():
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).write_text(text, encoding="utf-8")
    return root
