"""Launching a `landlock` sandbox: its private folders, and what it may read and write."""

import contextlib
import os
from typing import TYPE_CHECKING

from hutch._backends.landlock.landlocked_template import settings_of
from hutch._launch.forked.forked_guest import ForkedLaunch, chown_tree
from hutch._launch.forked.helpers import is_host_root
from hutch._model.errors import HutchError
from hutch._runtime import event_loop
from hutch._wire.confinement_plan import BASE_PLAN

if TYPE_CHECKING:
    from hutch._model.layers import Layer
    from hutch._wire.control_messages import LandlockStart
    from hutch._wire.root_plan import Source


class LandlockLaunch(ForkedLaunch):
    _ended_from_outside = False

    async def _make_start(self) -> tuple["LandlockStart", list["Source"]]:
        spec, host, workspace = self._request
        template = self._template
        user = None if host.shown or workspace else settings_of(template)["other_user"]
        scratch = self._make_scratch(await template.scratch_folder())
        own = {name: f"{scratch}/{name}" for name in ("tmp", "home", "shm")}
        if spec and spec.project:
            self.workdir = spec.project
        elif workspace:
            self.workdir = workspace.files
            if is_host_root():
                await event_loop.uninterrupted(
                    event_loop.in_thread(chown_tree, workspace.files, 0, 0)
                )
        else:
            self.workdir = own["workspace"] = f"{scratch}/workspace"
        os.chmod(scratch, 0o711)
        self._own_folders = [*own.values()]
        for folder in self._own_folders:
            os.mkdir(folder, 0o700)
            if user:
                os.chown(folder, *user)
        if user and self.is_slot:
            os.chown(scratch, *user)
        self._environment.env.update(HOME=own["home"], TMPDIR=own["tmp"])
        counted = [*own.values(), *([workspace.files] if workspace else [])]
        start: LandlockStart = {
            "type": "landlock",
            "plan": {
                **BASE_PLAN,
                "new_session": True,
                "switch_user": user,
                "landlock": True,  # the filter is for each command, since the guest answers it
                "user": user,
                "may_be_unbounded": True,  # with no_new_privs, nothing can be gained from it
                "first_process": False,
                "read_only_root": False,
            },
            "readable": [folder.host for folder in host.shown if not folder.writable],
            "writable": counted + [folder.host for folder in host.shown if folder.writable],
            "shared_memory": own["shm"],
            "slot_folder": scratch if self.is_slot else None,
            "settings": {
                "alone": self.single_use,
                "cgroups": template.cgroups is not None,
                "profile": "",
                "disk": {
                    "in_memory": False,
                    "limit": self.limits.disk,
                    "folders": counted,
                    "foreign": [],
                    "shared_memory": None,
                },
            },
        }
        return start, []

    def _can_be_slot(self) -> bool:
        return True

    def _has_new_disk(self, guest: int) -> bool:
        return not any(map(os.listdir, self._own_folders))

    async def _show_layer(self, layer: "Layer") -> str:
        from hutch._backends.landlock.package_layers import place

        return await event_loop.in_thread(place, layer, settings_of(self._template)["layers_dir"])

    def why_ended(self) -> HutchError | None:
        self._ended_from_outside = True
        return None

    async def _after_exit(self, *, forced: bool) -> None:
        if forced or self._ended_from_outside:
            with contextlib.suppress(EOFError):  # a broker kills them all before it exits
                await self._template.ask_broker({"type": "kill_orphans"})
