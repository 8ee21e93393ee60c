"""The links, anchors and repository paths that the docs name, and the docs pages that the code names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FOLDERS = [path for path in ROOT.iterdir() if path.is_dir() and not re.match(r"\.(?!ci$)|build$", path.name)]
# A path starts with one of the repository's folders, or else is told by its suffix.
PATH = re.compile(
    rf"(?<![\w./-])(?:(?:{'|'.join(re.escape(folder.name) for folder in FOLDERS)})/[\w./-]*"
    r"|\w[\w.-]*/[\w./-]+\.(?:py|md|proto)\b)"
)
LINK = re.compile(r"\]\(([^)\s]+)\)")


def anchors(page):
    """As GitHub makes them from headings."""
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.+)", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_names_only_links_and_paths_that_exist(page):
    text = page.read_text()
    links = [link for link in LINK.findall(text) if "://" not in link]
    assert [link for link in links if not leads_somewhere(page, link)] == []

    paths = [path.rstrip(".") for path in PATH.findall(LINK.sub("]", text))]
    paths += [f"benchmarks/{module}.py" for module in re.findall(r"-m benchmarks\.(\w+)", text)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in LINK.findall((ROOT / "README.md").read_text())}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_the_pages_that_the_code_and_the_chart_name_exist():
    files = [path for folder in FOLDERS for suffix in ("py", "yaml") for path in folder.rglob(f"*.{suffix}")]
    named = {page for path in files for page in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", path.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
