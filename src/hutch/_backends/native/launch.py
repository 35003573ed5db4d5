"""Launching a `native` sandbox: which folders it gets as mounts."""

import errno
from typing import TYPE_CHECKING, Any

from hutch._backends import reactor
from hutch._backends.native.plan import DISK_PLACE, make_plan
from hutch._backends.view import LAYERS, misplaced
from hutch._backends.warm.helpers import NOBODY, is_host_root
from hutch._backends.warm.launch import ForkedLaunch, hand_over
from hutch._model.errors import BackendError, PolicyError

if TYPE_CHECKING:
    from hutch._backends.layers import Layer

_MISPLACED = (errno.EROFS, errno.ENOTDIR, errno.EINVAL, errno.EEXIST)


class NativeLaunch(ForkedLaunch):
    _code_root = ""
    """Where the code's root lies in the sandbox's mount namespace."""

    async def _make_plan(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        _, host, lease = self._order
        sources = {
            folder.inside: {"path": folder.host, "writable": folder.writable, "as_owner": True}
            for folder in host.shown
        }
        own = {self.workdir: lease.files} if lease else {}
        if lease or not self._shape.fits_in_memory:
            own[DISK_PLACE] = self._make_scratch(await self._template.scratch_folder())
        for place, path in own.items():
            if is_host_root():  # not every file system can map ids, and these folders are ours
                await reactor.uninterrupted(reactor.in_thread(hand_over, path, *NOBODY))
            sources[place] = {"path": path, "writable": True, "as_owner": False}
        return make_plan(self._template, self._shape, host, list(sources)), [*sources.values()]

    async def _show_layer(self, layer: "Layer") -> str:
        place = f"{LAYERS}/{layer.name}"
        request = {"layer": {"folder": layer.folder, "place": self._code_root + place}}
        try:
            await self._template.ask_broker(request, self._guest)
        except (EOFError, PolicyError) as error:
            reason = str(error) or "it has ended"
            raise BackendError(f"cannot add packages to the sandbox: {reason}") from None
        return place

    def _setup_error(self, reply: dict[str, Any]) -> Exception:
        shown = [folder.inside for folder in self._order.host.shown]
        if reply["path"] in shown and reply["errno"] in _MISPLACED:
            return misplaced(reply["path"], reply["error"])
        return super()._setup_error(reply)
