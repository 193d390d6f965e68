"""The option --device. Given no path, pytest finds options here, but not in deeper folders."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "emulated", "cuda"], default="cpu")
    parser.addoption(
        "--metadata",
        choices=["host", "device"],
        help="where lengths and tables lie with --device; by default, each for half of the tests",
    )
    parser.addoption(
        "--kernel",
        choices=["portable", "hopper"],
        help="the attention kernel, where there are two; by default, each for half of the tests",
    )


def pytest_configure(config):
    if (name := config.getoption("device")) == "cpu":
        return
    import devices

    try:
        devices.current = {"emulated": devices.Emulator, "cuda": devices.Gpu}[name]()
    except OSError as error:
        raise pytest.UsageError(f"--device {name}: {error}") from None
    # Octavo is imported only now, since the emulator brings its own extension.
    import shim

    shim.install()
