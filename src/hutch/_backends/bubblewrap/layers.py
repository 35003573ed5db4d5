"""Adding a layer to a sandbox that `bwrap` has finished setting up."""

import subprocess
import sys

from hutch._launch.forked.helpers import is_host_root
from hutch._launch.programs import library_path
from hutch._launch.programs.view import LAYERS
from hutch._model.errors import BackendError
from hutch._model.layers import Layer
from hutch._os import processes
from hutch._runtime.package_files import PACKAGE_PARENT

_BOOT = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from hutch._guest.broker.mount_layer import main; main()"
)


def mount(bwrap: int, layer: Layer) -> str:
    """Blocks. It takes a process of its own, since one with threads cannot change namespaces."""
    command = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOT, PACKAGE_PARENT]
    place = f"{LAYERS}/{layer.name}"
    command += [layer.folder, place, "root" if is_host_root() else "user"]
    try:
        (guest,) = processes.children(bwrap)
        with open(f"/proc/{guest}/ns/mnt", "rb") as namespace:
            done = subprocess.run(
                command, stdin=namespace, capture_output=True, cwd="/", env=library_path.own_env()
            )
    except (OSError, ValueError) as error:
        raise BackendError(f"cannot reach the sandbox to add packages: {error}") from error
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise BackendError(f"cannot add packages to the sandbox: {reason}; use another backend")
    return place
