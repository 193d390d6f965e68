"""A KeyboardInterrupt at any line of the runner leaves it fit for the next call."""

import random
import sys
from collections import Counter
from pathlib import Path

import pytest

import octavo.runner
from models import random_prompts, tiny_model
from octavo.runner import Runner

FOLDER = str(Path(octavo.runner.__file__).parent)
KEEP_THE_CACHE = ("_cache.py", "_resident.py")
START, *ENDS = random_prompts(17, 1, 20, 30)
PROMPTS = [START + end for end in (*ENDS, ENDS[0])]


def traced(call, interrupt_at=None):
    """Count the visits to each of the runner's lines, and raise at one `(line, visit)`."""
    visits = Counter()

    def on_line(frame, event, _):
        if event == "line":
            line = Path(frame.f_code.co_filename).name, frame.f_lineno
            visits[line] += 1
            if (line, visits[line]) == interrupt_at:
                raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        name = frame.f_code.co_filename
        # A fingerprint changes nothing, and would be most of the lines.
        return on_line if name.startswith(FOLDER) and "_fingerprint" not in name else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        call()
    finally:
        sys.settrace(before)
    return visits


@pytest.mark.parametrize(
    ("model_type", "drafts", "files", "count"),
    [
        ("gemma2", False, KEEP_THE_CACHE, 10),
        pytest.param("gemma2", False, KEEP_THE_CACHE, None, marks=pytest.mark.slow),
        # The other files can only end a call between two methods of the cache.
        pytest.param("bamba", True, ".py", 20, marks=pytest.mark.slow),
    ],
)
def test_later_calls_give_the_right_tokens(model_type, drafts, files, count, monkeypatch):
    """The interrupted call finds a changed weight, grows the cache, has a prefix hit, and forks."""
    monkeypatch.setattr("octavo.runner._sizing._KEPT_TOKENS", 16)
    model = tiny_model(model_type, num_hidden_layers=2)
    expected = Runner(model).generate(PROMPTS, 2)
    options = {"speculate": 1, "draft_model": model} if drafts else {}

    def used_runner():
        runner, negate = (
            Runner(model, max_tokens=48, **options),
            model.model.embed_tokens.weight.data.neg_,
        )
        negate()
        runner.generate([START], 1)
        negate()
        return runner

    runner, rng = used_runner(), random.Random(0)
    visits = traced(lambda: list(runner.stream(PROMPTS, 2)))
    lines = sorted(line for line in visits if line[0].endswith(files))
    for line in rng.sample(lines, count or len(lines)):
        runner = used_runner()
        with pytest.raises(KeyboardInterrupt):
            traced(
                lambda r=runner: list(r.stream(PROMPTS, 2)), (line, rng.randint(1, visits[line]))
            )
        assert runner.generate(PROMPTS, 2) == expected, line


@pytest.mark.parametrize("method", ["admit", "fork", "free"])
def test_an_interrupt_between_the_updates_of_two_pools(method, monkeypatch):
    model, real, calls = tiny_model("gemma2"), getattr(octavo.BlockPool, method), []

    def interrupt_once(*args, **kwargs):
        result = real(*args, **kwargs)
        calls.append(args)
        if len(calls) == 1:
            raise KeyboardInterrupt
        return result

    runner = Runner(model)
    expected = runner.generate(PROMPTS, 2)
    monkeypatch.setattr(octavo.BlockPool, method, interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        runner.generate(PROMPTS, 2)
    assert runner.generate(PROMPTS, 2) == expected
