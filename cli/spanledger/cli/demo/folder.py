"""The folder that the agent may see."""

import os
from pathlib import Path

from spanledger.ledger.text import storable

MAX_READ_CHARS = 20_000
MAX_LISTED = 200

_IGNORED = ("__pycache__", "node_modules")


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
