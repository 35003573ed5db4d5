"""What a VM boots from, as it is stored: a kernel, two archives, and a manifest that names them."""

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from hutch._model.error_text import quote
from hutch._model.errors import BackendUnavailableError
from hutch._storage import data_dirs

_VERSION = 1
_MANIFEST = "image.json"
_PART = re.compile(r"(kernel|initramfs|disk_drivers)-[0-9a-f]{16}")
_BUILD = "run `hutch image build vm`"


class BootImage(NamedTuple):
    kernel: Path
    initramfs: Path
    """Holds /busybox, and modules in /modules whose names are in the order to load them."""
    disk_drivers: Path
    """More modules, in an archive that follows that one if the VM has a drive."""


def folder() -> Path:
    return Path(os.environ.get("HUTCH_VM_IMAGE") or data_dirs.folder("vm")).expanduser().absolute()


def load() -> BootImage:
    place = folder()
    manifest = read_manifest(place)
    if manifest is None:
        raise BackendUnavailableError(f"it has no kernel to boot yet; {_BUILD}")
    names = [str(manifest.get(part)) for part in BootImage._fields]
    if not all(_PART.fullmatch(name) and (place / name).is_file() for name in names):
        raise BackendUnavailableError(f"the image in {quote(str(place))} is damaged; {_BUILD}")
    return BootImage(*(place / name for name in names))


def read_manifest(place: Path) -> dict[str, object] | None:
    """Empty if it is damaged. One that a newer hutch wrote is refused."""
    try:
        manifest = json.loads((place / _MANIFEST).read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise BackendUnavailableError(
            f"cannot read the image in {quote(str(place))}: {error.strerror}; "
            "name a folder that this user can read in HUTCH_VM_IMAGE"
        ) from None
    except ValueError:
        return {}
    if not isinstance(manifest, dict) or not isinstance(manifest.get("version"), int):
        return {}
    if manifest["version"] > _VERSION:
        raise BackendUnavailableError(
            f"the image in {quote(str(place))} was built by a newer hutch; "
            "upgrade, or name another folder in HUTCH_VM_IMAGE"
        )
    return manifest


def store(place: Path, stage: Path, release: str, *parts: bytes) -> None:
    """The manifest is replaced last, so an interrupted build leaves the earlier image whole."""
    earlier = read_manifest(place) or {}
    manifest: dict[str, object] = {"version": _VERSION, "release": release}
    files = {}
    for part, content in zip(BootImage._fields, parts, strict=True):
        manifest[part] = name = f"{part}-{hashlib.sha256(content).hexdigest()[:16]}"
        files[name] = content
    files[_MANIFEST] = json.dumps(manifest).encode()
    for name, content in files.items():
        (stage / name).write_bytes(content)
        (stage / name).chmod(0o644)  # QEMU may be another user
        (stage / name).replace(place / name)
    for name in {str(earlier.get(part)) for part in BootImage._fields} - files.keys():
        if _PART.fullmatch(name):
            with contextlib.suppress(FileNotFoundError):
                (place / name).unlink()
