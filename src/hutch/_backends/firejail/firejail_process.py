"""Launching a guest through `firejail`."""

import os
from typing import TYPE_CHECKING

from hutch._backends.firejail import profile
from hutch._launch.forked.forked_guest import chown_tree
from hutch._launch.forked.helpers import is_host_root
from hutch._launch.programs import installations, library_path, pth_filter, view
from hutch._launch.spawned import wrapper
from hutch._launch.spawned.in_place import InPlaceLaunch
from hutch._launch.spawned.spawned_guest import PACKAGE, Invocation
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._wire.sandbox_layout import NOBODY, SHARED_MEMORY

if TYPE_CHECKING:
    from hutch._wire.root_plan import View
# There is no generated /etc here, so programs read the host's own.
_ETC = ("passwd", "group", "nsswitch.conf", "hosts", "localtime")


class FirejailLaunch(InPlaceLaunch):
    entry_point = "hutch._guest.entry.firejail"

    def _prepare(self) -> Invocation:
        invocation = super()._prepare()
        if self._workspace and is_host_root():
            chown_tree(self._workspace.files, 0, 0)
        root_view = self._view()
        with open(path := f"{self._folder}/profile", "xb") as file:
            file.write(os.fsencode(self._profile(root_view)))
        plan = wrapper.confinement_plan(
            self._spec, self._host, ("mnt", "pid", "ipc"), disk_on_host=True
        )
        plan |= {
            "user": (os.getuid(), os.getgid()),
            "first_process": False,
            "callers_devices": {SHARED_MEMORY: os.stat(SHARED_MEMORY).st_dev},
            "read_only_mounts": wrapper.program_identities(root_view, self._host),
            "links": root_view["links"],  # or else firejail mounted something else
            "hidden": [path],
        }
        # The profile's path is safe to pass: its sibling folders were checked for the profile.
        options = ["--quiet", "--deterministic-shutdown", f"--profile={path}", "--"]
        # The loader drops its variables for a set-uid program.
        variables = library_path.env(self._template_key.programs.library_folders)
        options[:0] = [f"--env={name}={value}" for name, value in variables.items()]
        return invocation._replace(
            argv=[wrapper.find("firejail", "firejail"), *options, *invocation.argv],
            env=invocation.env | {"GIT_CONFIG_NOSYSTEM": "1"},  # git fails on a masked file
            disk=invocation.disk | {"folders": [*self._own_folders, SHARED_MEMORY]},
            plan=plan,
        )

    def _view(self) -> "View":
        """The view, without what the host folders expose. Its links map to their real paths."""
        key, folders = self._template_key, [folder.host for folder in self._host.shown]
        root_view = view.build(key.files(), {}, (), NOBODY, key.host_network)
        trees = [tree["source"]["path"] for tree in root_view["trees"]]
        libraries = library_path.files(key.programs.library_folders)
        trusted = dict((key.guest_python.files | libraries).links)
        links = {
            path: os.path.realpath(path) for path in root_view["links"] if os.path.islink(path)
        }
        return root_view | {
            "trees": [
                tree for tree in root_view["trees"] if not view.within(tree["target"], folders)
            ],
            # For a symlink, firejail exposes the whole target.
            "links": {
                path: target
                for path, target in links.items()
                if not view.within(path, folders)
                and (path in trusted or view.within(target, trees) or _is_prefix(target, trees))
            },
        }

    def _profile(self, root_view: "View") -> str:
        key, folders = self._template_key, self._host.shown
        trees = [tree["source"]["path"] for tree in root_view["trees"]]
        etc = filter(os.path.exists, (f"/etc/{name}" for name in _ETC))
        readable = [*trees, *root_view["links"], *root_view["copies"], *etc]
        readable += [PACKAGE, f"{self._folder}/bin"]
        readable += [folder.host for folder in folders if not folder.writable]
        writable = [*self._own_folders, *(folder.host for folder in folders if folder.writable)]
        texts = pth_filter.replacements(key.programs.python, root_view, self._host, self.workdir)
        covered = [
            path for path, text in texts.items() if not text and profile.is_expressible(path)
        ]
        try:
            return profile.text(readable, writable, covered, host_network=key.host_network)
        except ValueError as error:
            raise PolicyError(
                f"a firejail profile cannot name {quote(error.args[0])}; use another backend"
            ) from None


def _is_prefix(folder: str, trees: list[str]) -> bool:
    """Whether it is an installation whose programs are exposed, and not a project."""
    is_installation = not installations.is_venv(folder) and bool(installations.parts(folder))
    return is_installation and f"{folder}/bin" in trees
