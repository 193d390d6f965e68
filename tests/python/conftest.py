import pytest
from hypothesis import settings

import octavo

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def _two_threads():
    octavo.set_num_threads(2)


@pytest.fixture(scope="session")
def pretrained():
    """The name of a pretrained model that is on this machine, or could be fetched."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        AutoTokenizer.from_pretrained(PRETRAINED)
        AutoModelForCausalLM.from_pretrained(PRETRAINED)
    except OSError:
        pytest.skip(f"offline: the pretrained model {PRETRAINED} could not be downloaded")
    return PRETRAINED


@pytest.fixture
def logits(monkeypatch):
    """The logits that the sampler is given, by request and position."""
    import torch

    from octavo.runner._sampling import Sampler

    seen, pick = {}, Sampler.pick

    def record(self, row, request, position):
        seen[request, position] = row
        return pick(self, row, request, position)

    monkeypatch.setattr(Sampler, "pick", record)
    return lambda request, prompt, new: torch.stack(
        [seen[request, len(prompt) + i] for i in range(len(new))]
    )
