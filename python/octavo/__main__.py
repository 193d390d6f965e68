"""``python -m octavo`` is the ``octavo`` command."""

from octavo._cli import main

main()
