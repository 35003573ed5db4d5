"""Launching a guest through `firejail`."""

import os

from hutch._backends import view
from hutch._backends.firejail import profile
from hutch._backends.spawned import wrapper
from hutch._backends.spawned.in_place import InPlaceLaunch
from hutch._backends.spawned.launch import PACKAGE, Invocation
from hutch._backends.warm.helpers import NOBODY, is_host_root
from hutch._backends.warm.launch import hand_over
from hutch._guest.disk import SHARED_MEMORY
from hutch._model.errors import PolicyError
from hutch._model.spelling import quote

# There is no generated /etc here, so programs read the host's own.
_ETC = ("passwd", "group", "nsswitch.conf", "hosts", "localtime")


class FirejailLaunch(InPlaceLaunch):
    entry_point = "hutch._linux.firejail"

    def _prepare(self) -> Invocation:
        invocation = super()._prepare()
        if self._lease and is_host_root():
            hand_over(self._lease.files, 0, 0)
        with open(path := f"{self._folder}/profile", "xb") as file:
            file.write(os.fsencode(self._profile()))
        plan = wrapper.sealing_plan(
            self._spec, self._host, ("mnt", "pid", "ipc"), disk_on_host=True
        )
        plan |= {"canary": path, "callers_shared_memory": os.stat(SHARED_MEMORY).st_dev}
        # The profile's path is as plain as those of the folders beside it, which the profile names.
        options = ["--quiet", "--deterministic-shutdown", f"--profile={path}", "--"]
        return invocation._replace(
            argv=[wrapper.find("firejail", "firejail"), *options, *invocation.argv],
            env=invocation.env | {"GIT_CONFIG_NOSYSTEM": "1"},  # git gives up on a covered file
            disk=invocation.disk | {"folders": [*self._own_folders, SHARED_MEMORY]},
            plan=plan,
        )

    def _profile(self) -> str:
        recipe, folders = self._recipe, self._host.shown
        paths = [*recipe.programs.paths(), *recipe.guest_python.paths]
        shown = view.build(paths, {}, (), NOBODY, recipe.host_network)
        trees = [tree["source"]["path"] for tree in shown["trees"]]
        links = [path for path in shown["links"] if os.path.islink(path) and path != "/etc/mtab"]
        etc = filter(os.path.exists, (f"/etc/{name}" for name in _ETC))
        readable = [*trees, *links, *shown["copies"], *etc, PACKAGE, f"{self._folder}/bin"]
        readable += [folder.host for folder in folders if not folder.writable]
        writable = [*self._own_folders, *(folder.host for folder in folders if folder.writable)]
        try:
            return profile.text(readable, writable, host_network=recipe.host_network)
        except ValueError as error:
            raise PolicyError(
                f"firejail cannot be told the path {quote(error.args[0])}; use another backend"
            ) from None
