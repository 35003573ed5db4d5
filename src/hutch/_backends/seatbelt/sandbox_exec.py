"""Launching a guest through `sandbox-exec`."""

import contextlib
import os
import signal
import sys
import time

from hutch._backends.seatbelt import xcode
from hutch._backends.seatbelt.profile import NETWORK_FILES, SYSTEM, Grants, Profile
from hutch._launch.programs import footprint, installations
from hutch._launch.programs.runtimes import Python
from hutch._launch.spawned.in_place import InPlaceLaunch
from hutch._launch.spawned.spawned_guest import PACKAGE, Invocation

_KILL_ROUNDS = 1000
_KILL_INTERVAL = 0.002


class SeatbeltLaunch(InPlaceLaunch):
    program = "/usr/bin/sandbox-exec"  # never from PATH

    def _prepare(self) -> Invocation:
        invocation = super()._prepare()
        self._marker = f"hutch.{os.urandom(16).hex()}"
        self._held.callback(self._kill_survivors)
        host_network = self._spec.policy.network == "host"
        programs = [
            *(*SYSTEM, *(NETWORK_FILES if host_network else ()), PACKAGE, f"{self._folder}/bin"),
            *xcode.paths(),
        ]
        files = footprint.following(programs) | self._template_key.files()
        files |= _framework_parts(self._template_key.programs.python)
        files |= _framework_parts(self._template_key.guest_python)
        profile = Profile(Grants(files, self._own_folders, self._host, host_network, self._marker))
        return invocation._replace(
            argv=[self.program, *profile.arguments(), *invocation.argv],
            env=invocation.env | xcode.variables(invocation.env["TMPDIR"]),
        )

    def _guest_argv(self, package_parent: str = "/") -> list[str]:
        """Loads the package by its file: an import would list the folder above, which is denied."""
        init = f"{PACKAGE}/__init__.py"
        setup = (
            "from importlib.util import module_from_spec, spec_from_file_location as find; "
            f"sys.modules['hutch'] = module_from_spec(find('hutch', {init!a})); "
        )
        return self._template_key.guest_argv(self.entry_point, package_parent, setup)

    def can_identify_guest(self) -> bool:
        """Whether macOS distinguishes the processes under this profile from the rest."""
        members = self._members()
        first = self._process.pid if self._process else None
        return first in members and os.getpid() not in members

    def _members(self) -> list[int]:
        """The processes under this sandbox's profile, which none of them can leave."""
        if sys.platform != "darwin":
            return []
        from hutch._os import libproc

        # One with no profile, or with a lax one, may look up any service.
        return [
            pid
            for pid in libproc.all_pids()
            if libproc.may_look_up(pid, self._marker)
            and libproc.may_look_up(pid, f"hutch.{os.urandom(16).hex()}") is False
            and libproc.bsd_info(pid)
        ]

    def _kill_survivors(self) -> None:
        """The code shares the guest's profile, so it can kill the guest and keep running."""
        for _ in range(_KILL_ROUNDS):
            if not (left := self._members()):
                return
            for pid in left:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(_KILL_INTERVAL)


def _framework_parts(python: Python) -> footprint.Footprint:
    """In a framework build, bin/python only starts the interpreter that lies in these."""
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(python.executable)))
    is_version = os.path.dirname(prefix).endswith(".framework/Versions")
    is_python = is_version and installations.standard_libraries(prefix)
    return footprint.in_place([prefix] if is_python else [])
