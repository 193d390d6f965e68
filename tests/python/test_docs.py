"""The manual's self-contained snippets run, with their own assertions."""

import re
from pathlib import Path

import pytest

import octavo

ROOT = Path(__file__).parents[2]
SNIPPETS = {
    f"{page.name}:{number}": code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for number, code in enumerate(re.findall(r"```python(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(name):
    assert "assert " in SNIPPETS[name]
    needs, _, code = SNIPPETS[name].partition("\n")
    if needs == " cuda" and not octavo._core._cuda()[1]:
        pytest.skip("needs a GPU")
    exec(code, {})
