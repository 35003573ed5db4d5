"""The settings fixed when a sandbox starts. Sandboxes with equal keys are interchangeable."""

import resource
from typing import NamedTuple

from hutch._model.operations import Spec
from hutch._model.policy import Limits
from hutch._model.security import Security


class Shape(NamedTuple):
    limits: Limits
    security: Security
    workdir: str
    single_use: bool
    warm: bool

    @classmethod
    def of(cls, spec: Spec) -> "Shape":
        limits = spec.policy._limits._replace(
            timeout=None, cpu_time=None, max_output=None, max_file=None
        )
        if limits.open_files and limits.open_files > most_open_files():
            limits = limits._replace(open_files=None)  # a default, which is then not enforced
        return cls(limits, spec.policy.security, spec.workdir, spec.single_use, spec.warm)

    @property
    def fits_in_memory(self) -> bool:
        return self.limits.disk_fits_in_memory


def most_open_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]
