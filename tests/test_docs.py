"""The manual's links and paths lead somewhere, and so do the source's references to the manual."""

import re
import subprocess

import pytest

from tests.daemon import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def tracked():
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    return [name for name in listed.split("\0") if (ROOT / name).is_file()]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    titles = (re.sub(r"\]\(.*?\)", "", heading) for heading in headings)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)(.+?)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_repository_paths_exist(page, tracked):
    folders = "|".join({re.escape(name.split("/")[0]) for name in tracked if "/" in name})
    code = [*FENCE.findall(page.read_text()), *re.findall(r"`(.+?)`", prose(page))]
    paths = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w/.@-]*", " ".join(code))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_pages_that_the_source_names_exist(tracked):
    named = [
        (name, link)
        for name in tracked
        for link in re.findall(
            r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", (ROOT / name).read_text(errors="replace")
        )
    ]
    assert named
    assert [(name, link) for name, link in named if not resolves(link, ROOT / "README.md")] == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}
