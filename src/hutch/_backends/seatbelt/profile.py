"""A sandbox's profile, in Apple's sandbox language. Of the rules that match, the last one wins."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from hutch._host_folders.resolve import HostFolders, trace
from hutch._launch.programs.footprint import Footprint

# Not all of /System, since /System/Volumes/Data is the whole disk. Nor Homebrew's etc/ and var/.
SYSTEM = (
    *("/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/libexec", "/usr/share"),
    *("/System/Library", "/System/Cryptexes", "/System/Volumes/Preboot/Cryptexes"),
    *("/Library/Apple", "/var/db/timezone", "/var/db/dyld", "/var/select"),
    *(f"/etc/{name}" for name in ("passwd", "group", "localtime", "protocols", "services")),
    *("/etc/ssl/cert.pem", "/etc/ssl/openssl.cnf", "/etc/apache2/mime.types"),
    *(
        f"{prefix}/{part}"
        for prefix in ("/usr/local", "/opt/homebrew", "/opt/local")
        for part in (
            *("bin", "sbin", "lib", "libexec", "include", "share", "Cellar", "opt"),
            *("etc/ca-certificates", "etc/openssl@3/cert.pem", "etc/openssl@3/openssl.cnf"),
        )
    ),
    "/nix/store",
)
NETWORK_FILES = ("/etc/hosts", "/etc/resolv.conf")

_READ = "file-read* file-map-executable process-exec"

_OPENING = """\
(version 1)
(deny default)
; The default leaves these out. The first would show the caller's environment.
(deny process-info* nvram* iokit-get-properties file-map-executable)

(allow process-fork)
(allow signal process-info* (target same-sandbox))
(allow process-info-listpids)
(allow sysctl-read
  (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.") (sysctl-name-prefix "kern.os")
  (sysctl-name "kern.argmax" "kern.hostname" "kern.version" "kern.usrstack64" "kern.ngroups"
    "kern.maxproc" "kern.maxfilesperproc" "kern.secure_kernel" "kern.sysv.semmns"
    "sysctl.proc_cputype" "sysctl.proc_translated" "vm.loadavg"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
; Apple's compilers and git ask where the user's temporary folder is. It stays closed.
(allow mach-lookup (global-name "com.apple.bsd.dirhelper"))
(allow file-read-metadata (regex #"^/private/var/folders(/[^/]+(/[^/]+(/[0CT])?)?)?$"))
; LLVM's OpenMP registers itself here as it starts, and some versions abort if they cannot.
(allow ipc-posix-shm* (ipc-posix-name-regex #"^/__KMP_REGISTERED_LIB_[0-9]+$"))
; For multiprocessing, under the names that Python gives.
(allow ipc-posix-sem (ipc-posix-name-prefix "/mp-") (ipc-posix-name-prefix "/loky-"))
(allow ipc-posix-shm* (ipc-posix-name-prefix "/psm_"))

; The loader opens the root folder.
(allow file-read* (literal "/") (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read-metadata (literal "/dev") (literal "/dev/stdin" "/dev/stdout" "/dev/stderr"))
(allow file-read* file-write-data (literal "/dev/null" "/dev/zero") (subpath "/dev/fd"))
; Only the terminals that were made in this sandbox.
(allow pseudo-tty)
(allow file-read* file-write* file-ioctl
  (literal "/dev/ptmx" "/dev/tty")
  (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow system-socket (socket-domain AF_UNIX))
"""

_HOST_NETWORK = """\
(allow system-socket)
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip "*:*"))
(allow sysctl-read (sysctl-name-prefix "net.routetable."))
(allow mach-lookup
  (global-name "com.apple.dnssd.service" "com.apple.trustd.agent"
    "com.apple.SystemConfiguration.DNSConfiguration" "com.apple.SystemConfiguration.configd"))
"""

_CLOSING = """\
; F_SETOWN signals any process, and the other two change a file that is open only for reading.
(deny system-fcntl (fcntl-command 6 80 110))
(deny file-write-setugid)
"""


class Grants(NamedTuple):
    """Folders may lie behind links: Seatbelt compares real paths, so they are followed here."""

    programs: Footprint
    own_folders: Iterable[str]
    host: HostFolders
    host_network: bool
    mark: str
    """A Mach service that only this sandbox may ask for, and that does not exist."""


class Profile:
    """No path is ever part of `text`, so no name can be read as a rule."""

    def __init__(self, grants: Grants) -> None:
        self.text = _OPENING + (_HOST_NETWORK if grants.host_network else "")
        self._names: dict[str, str] = {}
        self._rule("allow mach-lookup", "global-name", [grants.mark])
        self._allow_files(grants)
        self._guard(grants)
        self.text += _CLOSING

    def arguments(self) -> list[str]:
        """For `sandbox-exec`, before the program."""
        definitions = [f"-D{name}={value}" for value, name in self._names.items()]
        return ["-p", self.text, *definitions, "--"]

    def _allow_files(self, grants: Grants) -> None:
        programs, own = grants.programs.paths, list(grants.own_folders)
        shown = grants.host.shown
        named = [*programs, *own, *(path for each in shown for path in (each.inside, each.host))]
        named += [path for path, _ in grants.programs.links]
        steps = {step for path in named for step in trace(path)}
        self._rule("allow file-read-metadata", "literal", steps)
        self._rule(f"allow {_READ}", "subpath", programs | _real(each.host for each in shown))
        writable = {**dict.fromkeys(_real(own), True), **{s.host: s.writable for s in shown}}
        for path in sorted(writable):  # outer folders first
            if writable[path]:
                self._rule(f"allow {_READ} file-write*", "subpath", [path])
            else:
                self._rule("deny file-write*", "subpath", [path])
        # A socket in a host folder could be a server of the caller's.
        self._rule("allow network-bind network-inbound network-outbound", "subpath", _real(own))

    def _guard(self, grants: Grants) -> None:
        host = grants.host
        protected, hidden = _real(host.protected), _real(host.hidden)
        self._rule("deny file-write* file-link", "subpath", protected)
        self._rule(f"deny {_READ} file-write* file-link", "subpath", hidden)
        # Rules go by name, so what is moved would leave its rule behind.
        tops = _real([*grants.own_folders, *(each.host for each in host.shown)])
        steps = {step for path in (*tops, *protected, *hidden) for step in trace(path)}
        pinned = {
            os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            for path in host.pinned
        }
        self._rule("deny file-write-unlink", "literal", steps | pinned)

    def _rule(self, verdict: str, kind: str, values: Iterable[str]) -> None:
        names = [self._names.setdefault(value, f"P{len(self._names)}") for value in sorted(values)]
        if names:  # with no filter, a rule would hold for everything
            filters = "".join(f'\n  ({kind} (param "{name}"))' for name in names)
            self.text += f"({verdict}{filters})\n"


def _real(paths: Iterable[str]) -> set[str]:
    return set(map(os.path.realpath, paths))
