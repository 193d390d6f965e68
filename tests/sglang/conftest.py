"""Runs SGLang's package on the CPU, without its kernels. scripts/test-sglang sets up."""

import os
from pathlib import Path

os.environ |= {
    "SGLANG_PLATFORM": "plain_cpu",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
    ),
    # Nothing is reported, and nothing listens beyond this machine.
    "DO_NOT_TRACK": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

from sglang.srt.plugins import load_plugins

load_plugins()
