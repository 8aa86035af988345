"""The Python examples of the README and docs run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def for_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@for_pages([page for page in PAGES if EXAMPLE.search(page.read_text())])
def test_examples_run(page, tmp_path, monkeypatch):
    """The examples of one page share their variables."""
    monkeypatch.chdir(tmp_path)
    text, variables = page.read_text(), {"__name__": __name__}
    for example in EXAMPLE.finditer(text):
        above = "\n" * text.count("\n", 0, example.start(1))  # keeps line numbers in tracebacks
        exec(compile(above + example[1], str(page), "exec"), variables)


@for_pages(PAGES)
def test_links_resolve(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", EXAMPLE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_lists_every_page():
    assert [p.name for p in PAGES[1:] if f"(docs/{p.name})" not in PAGES[0].read_text()] == []
