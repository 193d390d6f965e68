"""pytest looks no deeper than this for options when it is given no path."""


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "emulated", "cuda"], default="cpu")
    parser.addoption(
        "--metadata",
        choices=["host", "device"],
        help="where lengths and tables lie with --device; by default, each for half of the tests",
    )
