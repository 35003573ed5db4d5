"""`python pretend_mac.py TEXT...`: run the checks so named on the guest's code for macOS."""

import os
import sys

from pretend_platform import pretend

pretend("darwin")

from hutch._backends.host.backend import Host  # noqa: E402
from hutch._launch.spawned.in_place import InPlaceLaunch  # noqa: E402
from hutch.testing import Skipped, checks  # noqa: E402


class PretendingLaunch(InPlaceLaunch):
    def _guest_argv(self):
        *start, boot = super()._guest_argv()
        here = os.path.dirname(os.path.abspath(__file__))
        first = f"import sys; sys.path[0] = {here!a}; import pretend_platform as p"
        boot = boot.replace("; main(", "; p.pretend_fence(); main(")
        return [*start, f"{first}; p.pretend('darwin'); {boot}"]


class PretendingHost(Host):
    async def open(self, spec):
        return await PretendingLaunch(spec._replace(warm=False)).open()


for part in sys.argv[1:]:
    chosen = [check for check in checks() if part in check.name]
    assert chosen, f"no check has {part!r} in its name"
    for check in chosen:
        try:
            check(PretendingHost())
            print("passed", check.name, flush=True)
        except Skipped:
            print("skipped", check.name, flush=True)
        except AssertionError as error:
            print("FAILED", check.name, repr(error), flush=True)
