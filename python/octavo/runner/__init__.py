"""Runs stock transformers language models on Octavo's paged attention."""

from octavo.runner._runner import Runner, Update

__all__ = ["Runner", "Update"]
