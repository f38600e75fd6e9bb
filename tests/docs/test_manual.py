"""The manual's worked example has the model's numbers, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.support.checkpoints import T5_SMALL
from tests.support.reference import assert_close

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_attention_example(bundle_of):
    page = (ROOT / "docs/attention.md").read_text()
    [program] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    found = {}
    exec(program.replace(T5_SMALL, str(bundle_of(T5_SMALL))), found)

    def row(title):
        [cells] = re.findall(rf"^\| {title}[^|]*\|((?: -?[\d.]+ \|)+)$", page, re.MULTILINE)
        return [float(cell) for cell in cells.strip("|").split("|")]

    assert_close(row("Content"), found["content"], 0.005)
    assert_close(row("Position bias"), found["bias"], 0.005)
    assert_close(row("Score"), found["content"] + found["bias"], 0.005)
    assert_close(row("Weight"), found["weights"], 0.005)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
