"""The manual's links lead somewhere, and the first page leads to all of it."""

import re

import pytest

from tests.support.manual import PAGES, ROOT


def links_of(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", (ROOT / page).read_text(), flags=re.DOTALL)
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_has_its_target(page):
    for file, anchor in links_of(page):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_first_page_lists_every_other():
    assert {file for file, _ in links_of("README.md")} >= set(PAGES[1:])
