"""Starts a host's HTTP server on loopback, and drives it with the openai client."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

START_SECONDS = 600
STORY = "A sheet that is folded three times gives eight leaves, or sixteen pages. "


@contextlib.contextmanager
def serve(command, log, **environment):
    """A client of the server that `command` starts, given --host and --port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with log.open("w") as output:
        server = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ
            | {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
            | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client:
            while not _answers(client):
                if server.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"the server did not start:\n{log.read_text()[-6000:]}")
                time.sleep(0.2)
            yield client
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(client):
    try:
        client.with_options(max_retries=0).models.list()
    except openai.APIConnectionError:
        return False
    return True


def concurrent_streams(client, model, questions, tokens):
    """The greedy answer to each question, all asked at once. Each must come in several pieces."""

    def ask(question):
        chunks = client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": question}],
            max_tokens=tokens,
            temperature=0,
            stream=True,
        )
        pieces = [x.choices[0].delta.content for x in chunks if x.choices]
        assert sum(map(bool, pieces)) > 1
        return "".join(filter(None, pieces))

    with ThreadPoolExecutor(len(questions)) as pool:
        return list(pool.map(ask, questions))


def expected_answers(name, questions, tokens):
    """The same from transformers' own `generate`, in float32."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation="sdpa")
    answers = []
    for question in questions:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        answers.append(
            tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        )
    return answers
