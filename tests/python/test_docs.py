"""The manual's self-contained snippets run, and it keeps up with the code."""

import importlib
import re
from pathlib import Path

import pytest

import octavo

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = {
    f"{page.name}:{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(name):
    assert "assert " in SNIPPETS[name]
    needs, _, code = SNIPPETS[name].partition("\n")
    if needs == " cuda" and not octavo._core._cuda()[1]:
        pytest.skip("needs a GPU")
    exec(code, {})


@pytest.mark.parametrize("name", ["decode_loop.py", "decode_loop.cpp"])
def test_the_guide_shows_the_examples_whole(name):
    """CTest and scripts/test-packages run the C++ one."""
    example = (ROOT / "examples" / name).read_text("utf-8")
    assert f"\n{example}```" in (ROOT / "docs" / "guide.md").read_text("utf-8")
    assert len(example.splitlines()) < 60


PATHS = (
    path.relative_to(ROOT / "python").with_suffix("").as_posix().removesuffix("/__init__")
    for path in sorted(ROOT.glob("python/octavo/**/*.py"))
)
PUBLIC_MODULES = {path.replace("/", ".") for path in PATHS if "/_" not in path}
FOLDERS = {"octavo.audit", "octavo.compat"}  # They have modules, but no names.


@pytest.mark.parametrize("module", sorted(PUBLIC_MODULES - FOLDERS))
def test_the_reference_lists_every_public_name(module):
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    if module == "octavo":
        listing = reference[: reference.index("| module |")]
    else:
        assert f"\n| `{module}` |" in reference, "list it, or start its name with an underscore"
        listing = reference.split(f"\n| `{module}` |")[1].splitlines()[0]
    assert set(importlib.import_module(module).__all__) <= set(re.findall(r"`(\w+)`", listing))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    listing = PAGES[0].read_text("utf-8").partition("## Documentation")[2]
    assert set(re.findall(r"\(docs/(.*?)\)", listing)) == {page.name for page in PAGES[1:]}
