"""Runs vLLM's source package on the CPU, with nothing of it compiled. scripts/test-vllm sets up."""

import os

os.environ |= {
    "OCTAVO_VLLM": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Triton's interpreter runs the small kernels with which vLLM prepares a step and samples. vLLM
    # accepts a Triton without a driver if the devices are hidden.
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    # Nothing is reported, and nothing listens beyond this machine.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

import pytest
from transformers import LlamaConfig
from vllm.plugins import load_general_plugins

load_general_plugins()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return str(folder)
