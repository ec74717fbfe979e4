import re
from pathlib import Path

import pytest

from kame_agent.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "deploy" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_setting_is_in_the_manual():
    manual = read(ROOT / "docs" / "configuration.md").lower().replace("-", "_")
    assert [name for name in Settings.model_fields if f"{name}`" not in manual] == []


def test_the_example_variables_are_settings():
    names = re.findall(r"^# KAME_(\w+)=", read(ROOT / ".env.example"), re.MULTILINE)
    assert names
    assert {name.lower() for name in names} <= set(Settings.model_fields)
