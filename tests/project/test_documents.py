"""The Python blocks of the README and the manual run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
ANY_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
LOCAL_LINK = re.compile(r"\]\((?!https://)([^)#]*)#?([^)]*)\)")


def with_python_blocks(pages):
    for page in pages:
        code = "".join(PYTHON_BLOCK.findall(page.read_text()))
        builds_a_package = "aoti_compile_and_package" in code
        if code:
            yield pytest.param(page, id=page.name, marks=[pytest.mark.slow] * builds_a_package)


def prose(page):
    return ANY_BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for path, anchor in LOCAL_LINK.findall(prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{path}#{anchor}"


@pytest.mark.parametrize("page", list(with_python_blocks(PAGES)))
def test_python_blocks_run(page, tmp_path, monkeypatch):
    """The blocks of one page share their variables."""
    monkeypatch.chdir(tmp_path)
    text, variables = page.read_text(), {"__name__": __name__}
    for block in PYTHON_BLOCK.finditer(text):
        above = "\n" * text.count("\n", 0, block.start(1))  # keeps line numbers in tracebacks
        exec(compile(above + block[1], str(page), "exec"), variables)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `a.b` op\n[1](#the-ab-op) [2](page.md#gone) [3](gone.md) [4](page.md)\n")
    assert list(broken_links(page)) == ["page.md#gone", "gone.md#"]


def test_readme_links_to_every_page():
    linked = {ROOT / path for path, _ in LOCAL_LINK.findall(prose(README))}
    assert set(PAGES) - linked == {README}
