"""The conformance checks that every backend must pass.

`python -m hutch.testing --backend NAME` runs them. So does pytest:

    @pytest.mark.parametrize("check", hutch.testing.checks(), ids=str)
    def test_conformance(check):
        check(MyBackend())
"""

from importlib import import_module

from hutch.testing._framework import REGISTERED, Check, Skipped

__all__ = ["Check", "Skipped", "checks"]

_TOPICS = (
    "runs",
    "programs",
    "limits",
    "containment",
    "separation",
    "commands",
    "files",
    "hostile_files",
    "shell",
    "interpreter",
    "functions",
    "network",
    "ports",
    "snapshots",
)


def checks(*, slow: bool = False) -> list[Check]:
    """Return the checks. With `slow`, also those that take minutes."""
    modules = [import_module(f"{__name__}._{topic}").__name__ for topic in _TOPICS]
    return [each for module in modules for each in REGISTERED[module] if slow or not each.slow]
