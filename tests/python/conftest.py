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
