"""The manual's links lead somewhere, and what it lists is what the code has."""

import ast
import re
from pathlib import Path

import pytest

from distro_swarm.protocol.limits import MAX_STALENESS
from distro_swarm.protocol.reports import Report
from docs.make_reference import PAGE, reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", read(page))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_file_and_folder_that_a_page_names_exists(page):
    folders = "|".join(path.name for path in (*ROOT.iterdir(), *(ROOT / "distro_swarm").iterdir()))
    named = re.findall(rf"`((?:{folders})/(?:[\w/]*/|[\w/]+\.py)?)`", prose(page))
    assert [
        one for one in named if not ((ROOT / one).exists() or (ROOT / "distro_swarm" / one).exists())
    ] == []


def test_the_command_reference_is_up_to_date():
    # Python's releases wrap the lines differently.
    written, current = ("".join(text.split()) for text in (read(PAGE), reference()))
    assert "###distro-bootstrapextend" in current and "--max-upload" in current
    assert written == current, "run `make docs`"


def test_every_event_and_kind_of_notice_is_described():
    kinds = {
        call.args[0].value
        for folder in ("distro_swarm", "peer", "bootstrap")
        for path in (ROOT / folder).rglob("*.py")
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(call, ast.Call)
        and ast.unparse(call.func).endswith(("Notice", "Skipped"))
        and call.args
        and isinstance(call.args[0], ast.Constant)
    }
    assert "too_slow" in kinds and kinds <= set(re.findall(r"`(\w+)`", read("commands.md")))
    for report in Report.__subclasses__():
        row = re.search(rf"(?m)^\| `{report.__struct_config__.tag}` \|.*", read("commands.md"))
        assert row and set(report.__struct_fields__) <= set(re.findall(r"`(\w+)`", row[0])), report


def test_the_pages_agree_with_the_code_on_staleness():
    assert f"from 2 to {MAX_STALENESS} |" in read("run-file.md")
    assert f"| `staleness` | {MAX_STALENESS} rounds |" in read("security.md")
