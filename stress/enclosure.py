"""A caller of hutch in a process of its own, and a census of all that it holds.

It has its own HUTCH_HOME, TMPDIR, cgroups and container label, and its orphans stay below the
driver. So the counts are exact even on a machine where others use hutch too.
"""

import asyncio
import contextlib
import ctypes
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import psutil

import hutch
from hutch._launch.forked import slot_pool
from hutch._runtime import event_loop

PATIENCE = 120
MEMORY = ("caller KiB", "helpers KiB")
IMAGE = "hutch-test/python"
WITH_SLOTS = ("native", "landlock")

_libc = ctypes.CDLL(None)
_PR_SET_CHILD_SUBREAPER = 36
_CLONE_NEWNS = 0x20000
_CONTROLLERS = {
    "pids",
    "memory",
    "cpuacct",
}  # not cpu, which would give all of it one process's share
_HELPERS = (1, 2)  # the generations, below the caller, of a broker and a template
_GUESTS = 3


class Failure(Exception):
    """hutch did something wrong."""


def expect(condition, complaint):
    if not condition:
        raise Failure(complaint)


def eventually(find, complaint):
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        expect(time.monotonic() < deadline, complaint)
        time.sleep(0.01)
    return found


def listing(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def docker(*words):
    return subprocess.run(["docker", *words], capture_output=True, text=True, check=True).stdout


class Enclosure:
    """With `small_disk`, this process gets a mount namespace, and the state a tmpfs in that."""

    def __init__(self, backend, *, patience=PATIENCE, small_disk=False):
        self.name = self.backend = backend
        self.patience = patience
        self._small_disk = small_disk
        self.id = os.urandom(6).hex()
        if backend == "docker":
            self.backend = hutch.Docker(image=IMAGE, pull="never", labels={"stress": self.id})
        self.caller = None

    def __enter__(self):
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._cleanup = contextlib.ExitStack()
        self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory("-stress")))
        if self._small_disk:
            self._mount_small_disk()
        self.home, self.tmp = self.folder / "home", self.folder / "tmp"
        for folder in (self.folder, self.home, self.tmp):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
        self.cgroups = [Path(tempfile.mkdtemp(prefix="stress-", dir=own)) for own in _own_cgroups()]
        self._cleanup.callback(self._clear)
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _mount_small_disk(self):
        if _libc.unshare(_CLONE_NEWNS):
            raise PermissionError("a small disk takes a mount namespace; run this as root")
        mount = partial(subprocess.run, check=True)
        mount(["mount", "--make-rprivate", "/"])
        mount(["mount", "-t", "tmpfs", "-o", "size=32m,nr_inodes=500", "tmpfs", self.folder])
        self._cleanup.callback(mount, ["umount", self.folder])

    def start_caller(self):
        self._pipe, theirs = multiprocessing.Pipe()
        if not (pid := os.fork()):
            try:
                self._pipe.close()
                self._serve(theirs)
            finally:
                os._exit(0)
        theirs.close()
        self.caller = psutil.Process(pid)

    def _serve(self, pipe):
        for cgroup in self.cgroups:
            (cgroup / "cgroup.procs").write_text("0")
        os.environ.update(HUTCH_HOME=str(self.home), TMPDIR=str(self.tmp), STRESS_ID=self.id)
        tempfile.tempdir = None
        while True:
            function, args = pipe.recv()
            try:
                pipe.send((function(self.backend, *args), None))
            except Exception:
                pipe.send((None, traceback.format_exc()))

    def begin(self, function, *args):
        """Have the caller call `function(backend, *args)`."""
        self._pipe.send((function, args))

    def answer(self, patience=PATIENCE):
        expect(self._pipe.poll(patience), f"the caller hangs: no answer in {patience} s")
        value, error = self._pipe.recv()
        expect(error is None, error)
        return value

    def call(self, function, *args, patience=PATIENCE):
        self.begin(function, *args)
        return self.answer(patience)

    def end_slots(self):
        """Returns how many were kept. That is up to chance, so a census is exact only without."""
        if self.name not in WITH_SLOTS:
            return 0
        self.census()  # the last run's is kept a moment after its result
        return self.call(_sweep_slots)

    def call_on_full_disk(self, function, *args, size, spared=0):
        self.census()  # a teardown that is still under way would free room afterwards
        with self.full_disk(size, spared):
            return self.call(function, *args)

    @contextlib.contextmanager
    def full_disk(self, size, spared):
        """Out of blocks, or with small files out of inodes, but for those of `spared` files."""
        (ballast := self.folder / "ballast").mkdir()
        with contextlib.suppress(OSError):
            for number in range(10_000):
                (ballast / str(number)).write_bytes(bytes(size))
        for file in sorted(ballast.iterdir())[:spared]:
            file.unlink()
        try:
            yield
        finally:
            shutil.rmtree(ballast)

    def kill_caller(self):
        self.caller.kill()
        self.caller.wait()
        self._pipe.close()
        self.caller = None

    def containers(self, *, running=False):
        if self.name != "docker":
            return []
        return docker(
            "ps", f"--all={not running}", "--quiet", "--filter", f"label=stress={self.id}"
        ).split()

    def cpu_seconds(self):
        """Used so far, without what a container engine used. None without cgroups."""
        for cgroup in self.cgroups:
            if (usage := cgroup / "cpuacct.usage").exists():
                return int(usage.read_text()) / 1e9
        return None

    def census(self):
        """What is held, once nothing runs and nothing changes."""
        deadline, seen = time.monotonic() + PATIENCE, []
        while seen[-3:] != seen[-1:] * 3 or not seen or seen[-1] is None:
            expect(time.monotonic() < deadline, f"it never comes to rest: {seen[-3:]}")
            time.sleep(0.05)
            try:
                seen.append(self._count())
            except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                seen.append(None)
        return seen[-1]

    def expect_at_most(self, allowed):
        """Returns the census. Teardown follows a result, so it may take a moment to get there."""
        deadline = time.monotonic() + self.patience
        while True:
            now = self.census()
            grown = [
                f"{kind} from {most} to {now[kind]}"
                for kind, most in allowed.items()
                if now[kind] > most
            ]
            if not grown:
                return now
            expect(time.monotonic() < deadline, f"growth in {', '.join(grown)}")

    def _count(self):
        """None if something is at work."""
        processes = self._processes()
        threads = [each for p in processes for each in Path(f"/proc/{p.pid}/task").iterdir()]
        if any((each / "stat").read_text().rpartition(") ")[2][0] in "RD" for each in threads):
            return None
        living = [each for each in processes if each.status() != psutil.STATUS_ZOMBIE]
        caller = [self.caller] if self.caller else []
        helpers = [each for n in _HELPERS for each in generation(self.caller, n)] if caller else []
        in_transit = self.home / "workspaces" / ".transit"
        return {
            "processes": len(processes),
            "threads": len(threads),
            "descriptors": sum(each.num_fds() for each in living),
            "mounts": self._count_mounts(living),
            "cgroups": self._count_cgroups(living),
            "temporary files": sum(
                len(folders) + len(files)
                for top in (self.tmp, self.home / "scratch", in_transit)
                for _, folders, files in os.walk(top)
            ),
            "containers": len(self.containers()),
            "caller KiB": sum(map(_anonymous_kib, caller)),
            "helpers KiB": sum(map(_anonymous_kib, set(helpers) & set(living))),
        }

    def _processes(self):
        """The caller's descendants and orphans. Dead orphans are reaped, as init would."""
        for child in psutil.Process().children():
            if child != self.caller:
                os.waitpid(child.pid, os.WNOHANG)
        return psutil.Process().children(recursive=True)

    def _count_cgroups(self, processes):
        """Those below the enclosure's own, and elsewhere below one that a broker holds."""
        held = {os.readlink(fd) for p in processes for fd in Path(f"/proc/{p.pid}/fd").iterdir()}
        tops = {*self.cgroups, *(path for path in held if path.startswith("/sys/fs/cgroup/"))}
        return len({(at, name) for top in tops for at, names, _ in os.walk(top) for name in names})

    def _count_mounts(self, processes):
        namespaces = {os.readlink(f"/proc/{each.pid}/ns/mnt"): each.pid for each in processes}
        namespaces.pop(os.readlink("/proc/self/ns/mnt"), None)
        tables = [Path(f"/proc/{pid}/mountinfo").read_text() for pid in namespaces.values()]
        shared = Path("/proc/self/mountinfo").read_text().count(f" {self.folder}/")
        return shared + sum(table.count("\n") for table in tables)

    def _clear(self):
        """Only a failure leaves anything for this to do but remove the cgroups."""
        while processes := psutil.Process().children(recursive=True):
            for each in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            os.wait()
        if containers := self.containers():
            subprocess.run(["docker", "rm", "--force", *containers], capture_output=True)
        if self.name == "docker":
            for volume in docker("volume", "ls", "--quiet", "--filter", f"name={self.id}").split():
                docker("volume", "rm", volume)
        for top in self.cgroups:
            for folder, _, _ in os.walk(top, topdown=False):
                os.rmdir(folder)


def _sweep_slots(_backend):
    """As the timer does for those that are idle."""

    async def sweep():
        pool = slot_pool._pool.value
        kept = len(pool.kept)
        pool._sweep()
        pool._sweep()
        return kept

    return asyncio.run_coroutine_threadsafe(sweep(), event_loop.loop()).result()


def workspace_name(own):
    """For the caller. By this name an enclosure finds the volumes that a failure has left."""
    return f"stress-{os.environ['STRESS_ID']}-{own}"


def generation(process, depth):
    """A process's children at depth 1, their children at depth 2, and so on."""
    found = [process]
    for _ in range(depth):
        parents, found = found, []
        for parent in parents:
            for children in Path(f"/proc/{parent.pid}/task").glob("*/children"):
                with contextlib.suppress(OSError, psutil.NoSuchProcess):
                    found += [psutil.Process(int(pid)) for pid in children.read_text().split()]
    return found


def guests_and_forkers(caller, backend):
    """A slot's forker is its guest's parent on `native`, and its child on `landlock`."""
    found = {"guest": [], "forker": []}
    for depth in (_GUESTS, _GUESTS + 1):
        for process in generation(caller, depth):
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if backend == "native":
                    is_guest = status.partition("NSpid:")[2].partition("\n")[0].split()[-1] == "1"
                    is_forker = depth == _GUESTS
                else:
                    is_guest = depth == _GUESTS
                    is_forker = os.getsid(process.pid) != process.pid  # as a command's would be
                if is_guest or is_forker:
                    found["guest" if is_guest else "forker"].append(process)
    return found


def guest_running(word):
    """The guest of this process's sandbox in which `word` is a command's argument, or None."""
    guests = generation(psutil.Process(), _GUESTS)
    for process in psutil.process_iter(["cmdline"]):
        if word in (process.info["cmdline"] or ()):
            for ancestor in process.parents():
                if ancestor in guests or ancestor.parent().name().startswith("containerd-shim"):
                    return ancestor
    return None


def _own_cgroups():
    """Only on cgroup v1 can a process's cgroup have children with limits of their own."""
    found = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if _CONTROLLERS & set(controllers.split(",")):
            found.append(f"/sys/fs/cgroup/{controllers}{path}")
    return found if all(os.access(folder, os.W_OK) for folder in found) else []


def _anonymous_kib(process):
    usage = process.memory_info()
    return (usage.rss - usage.shared) // 1024
