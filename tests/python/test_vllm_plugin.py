"""vLLM loads the plugin for everyone who has Octavo. tests/vllm has the back end's own tests."""

import sys
from importlib.metadata import entry_points

import pytest


@pytest.fixture
def plugin(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)  # Importing it would now fail.
    return entry_points(group="vllm.general_plugins")["octavo"].load()


@pytest.mark.parametrize("value", [None, "", "0"])
def test_vllm_is_touched_only_on_request(plugin, monkeypatch, value):
    monkeypatch.setenv("OCTAVO_VLLM", "1")
    with pytest.raises(ModuleNotFoundError, match="vllm"):
        plugin()
    monkeypatch.delenv("OCTAVO_VLLM")
    if value is not None:
        monkeypatch.setenv("OCTAVO_VLLM", value)
    assert plugin() is None


def test_an_unknown_value_is_refused(plugin, monkeypatch):
    monkeypatch.setenv("OCTAVO_VLLM", "yes")
    with pytest.raises(ValueError, match="OCTAVO_VLLM is 'yes', but must be 0 or 1"):
        plugin()
