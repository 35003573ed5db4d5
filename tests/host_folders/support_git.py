"""Real git on the host, and a command that shows whether it ran there."""

import os
import subprocess

IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Test"), ("EMAIL", "test@example.org"))
}
# For scripts. `arm FILE` writes a program that leaves a mark where only the host can.
HELPERS = """
set -e
arm() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\\ntouch "$MARK"\\n' > "$1"; chmod +x "$1"; }
new() { git init -q "$@"; (cd "${@: -1}"; echo one > f; git add f; git commit -qm first); }
EVIL='touch "$MARK"; false'
"""


def on_host(folder, script, *, check=True, **env):
    """The user's own commands. They run as the owner of the folder."""
    owner = folder.stat().st_uid
    become = {} if owner == os.geteuid() else {"user": owner, "group": owner, "extra_groups": []}
    base = {"PATH": os.defpath, "HOME": os.environ["HOME"], "GIT_EDITOR": "true", **IDENTITY}
    done = subprocess.run(
        ["bash", "-c", (HELPERS if check else "") + script],
        cwd=folder,
        env=base | {"MARK": str(mark(folder))} | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        **become,
    )
    assert not (check and done.returncode), done.stderr
    return done.stdout


def mark(project):
    return project.parent / "mark"


def runs_planted_code(project, script):
    on_host(project, script, check=False)
    ran = mark(project).exists()
    mark(project).unlink(missing_ok=True)
    return ran


def set_aside(project):
    return on_host(project, "find . -name '*.disarmed~' -printf '%P\\n' | sort").split()
