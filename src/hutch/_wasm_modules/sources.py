"""Where WebAssembly modules come from: bytes, a path, a URL or an npm package."""

import contextlib
import os
import re
import stat
from typing import NamedTuple

from hutch._model.error_text import missing_path, quote
from hutch._model.errors import PolicyError
from hutch._wasm_modules.module_errors import too_large

ModuleSource = str | os.PathLike[str] | bytes | bytearray | memoryview

MAX_MODULE = 64 * 2**20

HEADER = b"\0asm\x01\0\0\0"
_PIN = "sha256="
_OTHER_FORMATS = {
    rb"\Z": "it is empty",
    rb"\0asm..\x01\0": "it is a component; build a core module, such as for wasm32-wasip1",
    rb"\0asm": "its header is cut short or of an unknown version; build or fetch it again",
    rb"(\xef\xbb\xbf)?\s*(\(\s*module|\(;|;;)": "it is in the text format; run wat2wasm on it",
    rb"(\xef\xbb\xbf)?\s*<": "it is a web page; use the address of the raw file",
    rb"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
    rb"\x1f\x8b|PK\x03\x04|\x28\xb5\x2f\xfd": "it is compressed; unpack it first",
    rb"\x7fELF|MZ|\xcf\xfa\xed\xfe": "it is a native program; build it for a wasm32 target",
}


class ModuleFile(NamedTuple):
    name: str
    """For messages. It holds none of a URL's secrets."""
    content: bytes
    digest: str


def is_remote(source: object) -> bool:
    """Whether `source` is a URL or an npm package. A `Path` never is."""
    return isinstance(source, str) and source[:8].lower().startswith(
        ("http://", "https://", "npm:")
    )


def load_module(
    source: ModuleSource,
    *,
    sha256: str | None = None,
    max_size: int = MAX_MODULE,
    registry: str | None = None,
) -> ModuleFile:
    """Blocks while it downloads. A URL or a package may end in `#sha256=...`."""
    import hashlib

    pins = set() if sha256 is None else {_parse_digest(sha256)}
    if isinstance(source, bytes | bytearray | memoryview):
        name, content = "the module", bytes(source)
    elif isinstance(source, str) and is_remote(source):
        source, _, fragment = source.partition("#")
        if fragment.lower().startswith(_PIN):
            pins.add(_parse_digest(fragment[len(_PIN) :]))
        elif fragment:  # it may be meant as a check, which must not be skipped in silence
            raise PolicyError(f"only #sha256=... may end a module's address, not {quote(fragment)}")
        name, content = _fetch(source, min(pins, default=None), max_size, registry)
    elif isinstance(source, str | os.PathLike):
        path = os.path.expanduser(os.fsdecode(source))
        name, content = f"module {quote(path)}", _read_file(path, max_size)
    else:
        raise PolicyError(
            "a module's source must be a path, bytes, a URL or 'npm:name/file.wasm'; "
            f"got {type(source).__name__}"
        )
    if len(content) > max_size:
        raise too_large(name, max_size)
    digest = hashlib.sha256(content).hexdigest()
    for wrong in pins - {digest}:
        raise PolicyError(
            f"{name} has the SHA-256 {digest}, not {wrong}; "
            "it was not run. If it was meant to change, give the new digest"
        )
    check_header(content, name)
    if pins and is_remote(source):
        _write_cached(digest, content)
    return ModuleFile(name, content, digest)


def check_header(content: bytes, name: str) -> None:
    if content.startswith(HEADER):
        return
    start = content[:256]
    guesses = (
        what for pattern, what in _OTHER_FORMATS.items() if re.match(pattern, start, re.DOTALL)
    )
    what = next(guesses, f"it starts with {start[:8]!r}; give a compiled .wasm file")
    raise PolicyError(f"{name} is not a WebAssembly module: {what}")


def _read_file(path: str, max_size: int) -> bytes:
    name = f"module {quote(path)}"
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise PolicyError(f"{name} is not a plain file; name the .wasm file itself")
        if status.st_size > max_size:
            raise too_large(name, max_size)
        with open(path, "rb") as file:
            return file.read(status.st_size)
    except PolicyError:
        raise
    except PermissionError:
        raise PolicyError(f"{name} may not be read; check its permissions") from None
    except (OSError, ValueError):
        if "://" in path[:16]:
            raise PolicyError("a module's URL must start with https:// or http://") from None
        raise missing_path("module", path) from None


def _parse_digest(text: object) -> str:
    if isinstance(text, str) and (
        found := re.fullmatch(r"\s*(?:sha256:)?([0-9a-f]{64})\s*", text.lower())
    ):
        return found[1]
    raise PolicyError(f"sha256={quote(text)} must be 64 hexadecimal digits, as `sha256sum` prints")


def _fetch(source: str, pin: str | None, max_size: int, registry: str | None) -> tuple[str, bytes]:
    from hutch._wasm_modules import download, npm

    is_package = source[:4].lower() == "npm:"
    name = f"module {quote(source if is_package else download.without_secrets(source))}"
    if pin and (content := _read_cached(pin, max_size)):
        return name, content
    if not is_package:
        return name, download.get(source, max_size)
    wanted = npm.parse(source[4:])
    if path := npm.installed_path(wanted):
        return name, _read_file(path, max_size)
    return name, npm.fetch(wanted, max_size, registry, pinned=pin is not None)


def _cache_path(digest: str) -> str:
    from hutch._wasm_modules.disk_cache import private_folder

    return os.path.join(private_folder("downloads"), f"{digest}.wasm")


def _read_cached(digest: str, max_size: int) -> bytes | None:
    """A pinned download cannot change, so it is fetched only once."""
    import hashlib

    path = _cache_path(digest)
    with contextlib.suppress(PolicyError, OSError):
        content = _read_file(path, max_size)
        if hashlib.sha256(content).hexdigest() == digest:
            os.utime(path)
            return content
        os.remove(path)
    return None


def _write_cached(digest: str, content: bytes) -> None:
    from hutch._wasm_modules.disk_cache import write_whole

    if not os.path.exists(path := _cache_path(digest)):
        with contextlib.suppress(OSError):  # a full disk costs only the next download
            write_whole(path, content)
