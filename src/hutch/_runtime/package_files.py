"""Where hutch is installed, for the processes that import it and for source sent as text."""

import os
from functools import cache

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
PACKAGE_PARENT = os.path.dirname(PACKAGE)


@cache
def guest_source(name: str) -> str:
    with open(os.path.join(PACKAGE, "_guest/kernels", name), encoding="utf-8") as file:
        return file.read()
