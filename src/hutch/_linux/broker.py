"""The broker: the one helper that keeps the host's view of the file system.

    caller ── broker ── template ── guest ── the code
              │         └ first process of a user, mount and PID namespace; never the host's root
              └ the caller's own user

It starts the template in a root built for it, and opens the host folders that a policy shows. When
the caller goes, it ends the template, and with that every sandbox, and removes what they used.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import os
import select
import time

from hutch._guest import libc
from hutch._linux import claims, messages, mounts, namespaces, root

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._guest.wire import Message

TEMPLATE_FD = 3
BROKER_FD = 4

_NOBODY = (65534, 65534)
_CLEANUP_TRIES = 200


def main() -> NoReturn:
    _leave_callers_session()
    libc.closerange(BROKER_FD + 1, 2**31 - 1)
    os.set_inheritable(BROKER_FD, False)
    os.chdir("/")
    os.umask(0o022)
    caller = _socket.socket(fileno=BROKER_FD)
    leftovers = _Leftovers()
    try:
        messages.send(caller, {})
        plan, _ = messages.receive(caller)  # the descriptors hold the claims on the cgroups
        leftovers.cgroups = plan["cgroups"]
        broker = _Broker(plan)
        leftovers.template = broker.start_template()
        _serve(caller, broker, leftovers, plan["owner"])
    except (EOFError, ConnectionError):
        pass
    except OSError as error:
        _report_failure(error)
    finally:
        leftovers.remove()
    os._exit(0)


def _leave_callers_session() -> None:
    """Neither the caller's terminal nor its signal settings may reach a sandbox."""
    if os.getsid(0) != os.getpid():
        os.setsid()
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        _signal.signal(number, _signal.SIG_IGN)  # discards a Ctrl-C that came in the meantime
        if number != _signal.SIGPIPE:
            _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())


def _report_failure(error: OSError) -> None:
    messages.send(_socket.socket(fileno=TEMPLATE_FD), {"unavailable": str(error)})


def _serve(caller: _socket.socket, broker: _Broker, leftovers: _Leftovers, owner: int) -> None:
    watched = select.poll()
    # The owner's socket could live on in a process that it forked, so watch the owner itself too.
    for fd in (caller.fileno(), libc.pidfd_open(owner), libc.pidfd_open(leftovers.template)):
        watched.register(fd, select.POLLIN)
    os.close(TEMPLATE_FD)
    while [fd for fd, _ in watched.poll()] == [caller.fileno()]:
        request, _ = messages.receive(caller)
        leftovers.folders += request["folders"]
        opened: list[int] = []
        try:
            for source in request["sources"]:
                opened.append(broker.open_tree(**source))
            messages.send(caller, {}, opened)
        except OSError as error:
            messages.send(caller, {"error": error.strerror, "path": error.filename})
        for fd in opened:
            os.close(fd)


class _Broker:
    def __init__(self, plan: Message) -> None:
        self._plan = plan
        self._is_root: bool = plan["root"]
        self._id_maps: dict[tuple[int, int], int] = {}
        if not self._is_root:
            namespaces.enter_user_namespace(namespaces.MOUNT, plan["user"])

    def open_tree(self, path: str, writable: bool, as_owner: bool) -> int:
        """With `as_owner`, the sandbox's user gets the rights of the one who owns `path`."""
        attributes = mounts.NO_DEVICES | (0 if writable else mounts.READ_ONLY)
        tree = mounts.restrict(mounts.clone(path), attributes)
        if as_owner and self._is_root:
            status = os.fstat(tree)
            try:
                mounts.restrict(tree, 0, id_map=self._id_map(status.st_uid, status.st_gid))
            except OSError:
                # Without the mapping the code has a stranger's rights, which may do for reading.
                if writable or not status.st_mode & 0o004:
                    os.close(tree)
                    reason = "its file system has no id-mapped mounts, which root needs"
                    raise OSError(errno.EOPNOTSUPP, reason, path) from None
        return tree

    def _id_map(self, uid: int, gid: int) -> int:
        if (uid, gid) not in self._id_maps:
            pid = namespaces.fork_into(namespaces.USER)
            if pid == 0:
                select.select([], [], [], 10)
                os._exit(0)
            try:
                namespaces.map_ids(pid, (uid, gid), _NOBODY)
                self._id_maps[uid, gid] = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
            finally:
                os.kill(pid, _signal.SIGKILL)
                os.waitpid(pid, 0)
        return self._id_maps[uid, gid]

    def start_template(self) -> int:
        view = self._plan["view"]
        trees = {tree["target"]: self.open_tree(**tree["source"]) for tree in view["trees"]}
        for device in root.DEVICES:
            if os.path.exists(device):
                trees[device] = mounts.restrict(mounts.clone(device), mounts.READ_ONLY)
        contents = root.read_copies(view)
        if self._is_root:
            os.setgroups([])
        mapped, release = os.pipe()
        user = namespaces.USER if self._is_root else 0
        pid = namespaces.fork_into(user | namespaces.MOUNT | namespaces.PID)
        if pid == 0:
            os.close(release)
            try:
                if os.read(mapped, 1):
                    self._become_template(trees, contents)
            except OSError as error:
                _report_failure(error)
            os._exit(1)
        if self._is_root:
            namespaces.write_setting(f"/proc/{pid}/setgroups", "deny")
            namespaces.map_ids(pid, self._plan["user"], _NOBODY)
        os.write(release, b"!")
        for fd in (mapped, release, *trees.values()):
            os.close(fd)
        return pid

    def _become_template(self, trees: dict[str, int], contents: dict[str, bytes]) -> NoReturn:
        plan = self._plan
        uid, gid = plan["user"]
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
        mounts.stop_propagation()
        trees["/proc"] = root.new_proc()
        new_root = root.new_root()
        mounts.become_root(new_root)
        root.furnish(plan["view"], trees, contents)
        root.make_links(plan["view"]["last_links"])
        root.seal(new_root)
        namespaces.hold_capabilities(namespaces.all_capabilities())
        # Starting anew in here also makes /proc/self/exe a read-only file for every fork.
        os.execve(plan["argv"][0], plan["argv"], plan["env"])


class _Leftovers:
    """What only the host can remove."""

    def __init__(self) -> None:
        self.template = 0
        self.cgroups: list[str] = []
        self.folders: list[str] = []

    def remove(self) -> None:
        if self.template:
            os.kill(self.template, _signal.SIGKILL)
            os.waitpid(self.template, 0)  # returns once its whole namespace is empty
        for cgroup in self.cgroups:
            for _ in range(_CLEANUP_TRIES):
                if claims.remove_cgroups(cgroup):
                    break
                time.sleep(0.01)
        for folder in self.folders:
            claims.remove_tree(folder)
