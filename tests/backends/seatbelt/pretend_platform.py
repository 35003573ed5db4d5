"""Make hutch's modules, and no others, see macOS's or Windows's standard library.

This finds a call that is missing there. It cannot show that one which exists behaves alike.
"""

import builtins
import importlib.util
import os
import sys
import types

_LINUX_ONLY = {
    "os": """O_PATH O_TMPFILE pipe2 waitid memfd_create pidfd_open listxattr getxattr setxattr
        removexattr sched_getaffinity setresuid setresgid unshare setns splice copy_file_range
        posix_fallocate eventfd""",
    "signal": "pidfd_send_signal sigtimedwait sigwaitinfo SIGRTMIN SIGPWR",
    "socket": "MSG_CMSG_CLOEXEC MSG_NOSIGNAL SOCK_NONBLOCK SOCK_CLOEXEC SO_PEERCRED AF_NETLINK",
    "select": "epoll poll",
    "resource": "prlimit",
    "fcntl": "F_SETPIPE_SZ F_GETPIPE_SZ F_ADD_SEALS",
}
_UNIX_ONLY = {
    "os": """uname fork register_at_fork getuid geteuid getgid getegid chown fchown fchmod fwalk
        O_NOFOLLOW O_DIRECTORY O_NONBLOCK O_CLOEXEC O_NOCTTY sysconf statvfs pread writev killpg
        setsid wait4 WNOHANG SEEK_DATA SEEK_HOLE mkfifo openpty""",
    "signal": """SIGKILL SIGSTOP SIGCONT SIGURG SIGHUP SIGQUIT SIGPIPE SIGCHLD SIGWINCH SIGTTIN
        SIGALRM SIGUSR1 SIGUSR2 SIGXCPU pthread_sigmask""",
    "socket": "AF_UNIX SCM_RIGHTS CMSG_SPACE MSG_DONTWAIT send_fds recv_fds",
    "select": "POLLIN POLLOUT",
}
_UNIX_MODULES = ("fcntl", "resource", "termios", "tty", "pty", "pwd", "grp")


def _lacking(real, missing, changed):
    def attribute(name):
        if name in missing:
            raise AttributeError(f"module {real.__name__!r} has no attribute {name!r}")
        return getattr(real, name)

    module = types.ModuleType(real.__name__)
    vars(module).update(changed, __getattr__=attribute)
    return module


def _no_c_library(*_, **__):
    raise TypeError("Windows loads a library only by its name")


def _without_dir_fd(function):
    def call(*arguments, **options):
        if any(name.endswith("dir_fd") and options[name] is not None for name in options):
            raise NotImplementedError("dir_fd unavailable on this platform")
        return function(*arguments, **options)

    return call


def pretend(platform):
    windows = platform == "win32"
    changed = {"sys": {"platform": platform}}
    if windows:
        names = ("open", "stat", "lstat", "mkdir", "unlink", "rename", "utime", "readlink")
        changed["os"] = {name: _without_dir_fd(getattr(os, name)) for name in names}
        changed["os"] |= {"name": "nt", "supports_dir_fd": set()}
        changed["ctypes"] = dict.fromkeys(("CDLL", "PyDLL"), _no_c_library)
    real_import = builtins.__import__

    def narrowed_import(name, globals=None, locals=None, fromlist=(), level=0):
        if not (globals or {}).get("__name__", "").startswith("hutch"):
            return real_import(name, globals, locals, fromlist, level)
        if windows and name in _UNIX_MODULES:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        module, plain = real_import(name, globals, locals, fromlist, level), name.lstrip("_")
        missing = _LINUX_ONLY.get(plain, "").split() + _UNIX_ONLY.get(plain, "").split() * windows
        if missing or name in changed:
            return _lacking(module, missing, changed.get(name, {}))
        return module

    builtins.__import__ = narrowed_import
    if not windows:
        _stand_in_for_libproc()


def _stand_in_for_libproc():
    path = os.path.join(os.path.dirname(__file__), "pretend_libproc.py")
    spec = importlib.util.spec_from_file_location("libproc", path)
    sys.modules["hutch._os.libproc"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def pretend_fence():
    """In a guest: an idle limit, which its processes inherit, stands in for their profile."""
    import resource

    from hutch._os import darwin

    mark = (2**50 + int.from_bytes(os.urandom(6)),) * 2
    resource.setrlimit(resource.RLIMIT_RSS, mark)

    def is_marked(pid):
        try:
            return resource.prlimit(pid, resource.RLIMIT_RSS) == mark
        except OSError:
            return False

    darwin._SIGNALS_CONFINED, darwin._can_signal = True, is_marked
