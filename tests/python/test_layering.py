"""The folders of src/ depend on each other in one direction, as docs/architecture.md has it."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

SRC = Path(__file__).parents[2] / "src"
MAY_INCLUDE = {
    "base": set(),
    "cache": {"base"},
    "formats": {"base"},
    "schedule": {"base", "formats"},
    "ops": {"base", "formats", "schedule"},
    "c_api": {"base", "formats"},
    "backends": {"base", "formats", "schedule"},
}


def included_folders():
    folders = defaultdict(set)
    for path in SRC.rglob("*.*"):
        own = path.parent.relative_to(SRC)
        names = re.findall(r'^#include "(?!octavo/)(.*)"', path.read_text("utf-8"), re.M)
        folders[own] |= {Path(name).parent for name in names} - {own}
    return folders


def test_no_folders_include_each_other():
    folders = included_folders()
    assert {folder.parts[0] for folder in folders} == set(MAY_INCLUDE)
    graphlib.TopologicalSorter(folders).prepare()
    for folder, others in folders.items():
        top = folder.parts[0]
        assert {other.parts[0] for other in others} <= {top} | MAY_INCLUDE[top], folder
        back_ends = {other.parts[1] for other in others if other.parts[0] == "backends"}
        assert back_ends <= set(folder.parts) or folder == Path("backends"), folder


def test_no_operation_asks_which_device_it_is_on():
    for path in (SRC / "ops").iterdir():
        assert not re.search(r"is_cuda|cuda::|cpu::", path.read_text("utf-8")), path.name
