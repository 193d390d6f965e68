"""Settings for each prompt, and the ways in which a stream ends."""

import re

import numpy as np
import pytest
import torch

import octavo
from models import random_prompts, tiny_model
from octavo.runner import Runner, Update

PROMPTS = random_prompts(3, 40, 16, 5)


@pytest.fixture(scope="module")
def llama():
    return tiny_model("llama", num_hidden_layers=1)


@pytest.mark.parametrize("gpu", [False, True])
def test_each_prompt_has_the_tokens_that_its_settings_give_it_alone(llama, gpu, request):
    options = {
        "max_new_tokens": [6, 0, 4, 5],
        "temperature": [1.5, 1, 0, 0.7],
        "top_p": [1, 1, 0.5, 0.6],
        "seed": [7, 8, None, 9],
    }
    alone = [
        Runner(llama).generate([prompt], **{name: each[i] for name, each in options.items()})[0]
        for i, prompt in enumerate(PROMPTS)
    ]
    assert list(map(len, alone)) == options["max_new_tokens"]
    if gpu:  # There, all rows of a step are sampled together.
        request.getfixturevalue("fake")
    runner = Runner(llama, graphs=False)
    assert runner.generate(PROMPTS, **options) == alone
    backwards = {name: each[::-1] for name, each in options.items()}
    assert runner.generate(PROMPTS[::-1], **backwards) == alone[::-1]


def test_equal_prompts_draw_alike_only_with_equal_seeds_of_their_own(llama):
    def alike(seed):
        first, second = Runner(llama).generate([[1], [1]], 8, temperature=9, seed=seed)
        return first == second

    assert [alike(seed) for seed in ([3, 3], np.array([3, 3]))] == [True] * 2
    assert [alike(seed) for seed in (3, torch.tensor(3), [3, 4], [None, None])] == [False] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": [1]}, "seed is a list of 1, but must be one value or have one for each of the 2"),
        ({"max_new_tokens": [1, -1]}, "max_new_tokens[1] is -1"),
        ({"top_p": (0, 1)}, "top_p[0] is 0"),
        ({"max_new_tokens": [0, 40]}, "prompts[1] needs 5 blocks"),
    ],
)
def test_a_bad_value_in_a_list_is_named(llama, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Runner(llama, layout=octavo.CacheLayout(4, 16)).stream(PROMPTS[:2], **options)


def test_a_prompt_with_no_new_tokens_finishes_first(llama):
    assert next(Runner(llama).stream(PROMPTS[:2], [3, 0])) == Update(1, 0, (), finished=True)


@pytest.mark.parametrize("speculate", [0, 2])
def test_a_cancelled_prompt_gets_no_update_and_makes_room(llama, speculate):
    """The first two prompts fill the cache, so the third runs only once the second is gone."""
    drafts = {"speculate": speculate, "draft_model": llama if speculate else None}
    runner = Runner(llama, layout=octavo.CacheLayout(4, 16), **drafts)
    prompts = [*PROMPTS[:2], PROMPTS[3], [1]]
    expected = runner.generate(prompts, 6)
    updates = runner.stream(prompts, 6)
    seen = [next(updates)]
    updates.cancel(1)  # It is running, and its first update is due.
    updates.cancel(3)  # It is waiting.
    seen += updates
    assert [update.index for update in seen[:3]] == [0, 0, 2]
    tokens = [[t for u in seen if u.index == i for t in u.tokens] for i in range(4)]
    assert tokens == [expected[0], [], expected[2], []]
    updates.cancel(0)
    with pytest.raises(ValueError, match="index is 4, but the last prompt's is 3"):
        updates.cancel(4)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_closed_stream_gives_its_cache_back(llama, steps):
    runner = Runner(llama)
    runner.generate(PROMPTS[1:2], 1)
    updates = runner.stream(PROMPTS, 5)
    for _ in range(steps):
        next(updates)
    updates.close()
    assert list(updates) == []
    runner.generate(PROMPTS[1:2], 1)
    assert runner.stats["cached_tokens"] == 32
