"""The command of docs/transformers.md, driven by the openai client."""

import os
import subprocess
import sys

import pytest
import transformers
from packaging.version import Version

from servers import STORY, concurrent_streams, expected_answers, serve


@pytest.mark.slow
@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="too old")
def test_concurrent_streams(pretrained, tmp_path):
    questions = ["What is the capital of France?", STORY * 4 + "How many leaves?", "Count to ten."]
    octavo = [sys.executable, "-m", "octavo", "info", "--local-kernels"]
    fresh = {name: value for name, value in os.environ.items() if name != "LOCAL_KERNELS"}
    command = [
        *(sys.executable, "-m", "transformers.cli.transformers", "serve", pretrained),
        *("--continuous-batching", "--attn-implementation", "octavo/flash"),
        *("--dtype", "float32", "--device", "cpu", "--cb-num-blocks", 8),
        *("--cb-max-batch-tokens", 64, "--max-model-len", 512),
    ]
    kernels = subprocess.check_output(octavo, env=fresh, text=True).strip()
    log = tmp_path / "server.log"
    with serve(command, log, LOCAL_KERNELS=kernels) as client:
        answers = concurrent_streams(client, pretrained, questions, 8)
    assert answers == expected_answers(pretrained, questions, 8)
