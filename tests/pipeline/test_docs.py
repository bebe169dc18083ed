"""The manual holds together: its links lead somewhere, and the files that it names exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
CONTRIBUTING = (ROOT / "docs/contribute/contributing.md").read_text()


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page():
    assert [page for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


def files_named_in(text):
    return set(re.findall(r"`([\w./-]+\.(?:py|js|html))`", text))


def exists(path):
    """The page leaves out the middle of a source path, and writes a part to fill in with capitals."""
    top, _, rest = path.partition("/")
    folder = ROOT / top if top == "tests" else ROOT / top / "spanledger" / top
    return any(folder.glob(re.sub("[A-Z]+", "*", rest))) if rest else False


def test_the_files_that_contributors_are_sent_to_exist():
    assert [path for path in files_named_in(CONTRIBUTING) if not exists(path)] == []


@pytest.mark.parametrize("recipe", CONTRIBUTING.split("\n### A new ")[1:], ids=lambda recipe: recipe.partition("\n")[0])
def test_a_recipe_names_one_to_three_source_files(recipe):
    assert 1 <= sum(not path.startswith("tests/") for path in files_named_in(recipe)) <= 3
