"""Puts a failure into the one line that a command reports."""

from octavo._cli.terminal import printable

_EXTRAS = {
    **dict.fromkeys(("torch", "transformers", "psutil", "jinja2"), "models"),
    "matplotlib": "plot",
}


def user_error(error: Exception) -> str | None:
    """What the user can mend, or None if the error is of another kind."""
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        if package in _EXTRAS:
            return f"octavo: this command needs {package}: pip install 'octavo[{_EXTRAS[package]}]'"
    if isinstance(error, OSError | ValueError):
        return "octavo: " + printable(" ".join(str(error).split()))
    return None
