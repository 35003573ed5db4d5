"""The settings fixed when a sandbox starts. Sandboxes with equal keys are interchangeable."""

import resource
from typing import NamedTuple

from hutch._model.limits import Limits
from hutch._model.operations import Spec
from hutch._model.policy import limits_of
from hutch._model.security import Security


class SandboxKey(NamedTuple):
    limits: Limits
    security: Security
    workdir: str
    single_use: bool
    warm: bool

    @classmethod
    def of(cls, spec: Spec) -> "SandboxKey":
        limits = limits_of(spec.policy)._replace(
            timeout=None, cpu_time=None, max_output=None, max_file=None
        )
        if limits.open_files and limits.open_files > open_files_hard_limit():
            limits = limits._replace(open_files=None)  # a default, which is then not enforced
        return cls(limits, spec.policy.security, spec.workdir, spec.single_use, spec.warm)

    @property
    def fits_in_memory(self) -> bool:
        return self.limits.disk_fits_in_memory


def open_files_hard_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]
