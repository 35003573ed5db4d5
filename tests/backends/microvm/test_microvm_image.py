"""Building and loading what a VM boots from, and choosing how it runs. Nothing boots here."""

import gzip
import json
import lzma
import os
import random
import shutil
import struct
import subprocess
import sys

import pytest

import hutch
from hutch._backends.microvm import backend, cpio, image, machine
from hutch._backends.microvm.kernel import LinuxKernel
from hutch._model.operations import Spec

ELF = b"\x7fELF" + struct.pack("<III", 4, 8, 18) + b"Xen\0"
DRIVERS = {
    "virtio_mmio.ko": "virtio",
    "virtio_console.ko.gz": "virtio",
    "9pnet_virtio.ko.xz": "9pnet,virtio",
    "9p.ko": "9pnet,net-fs",
    "9pnet.ko": "",
    "net_fs.ko": "",
    "virtio_blk.ko": "virtio",
}


def pack(content, suffix):
    return {".gz": gzip.compress, ".xz": lzma.compress}.get(suffix, bytes)(content)


def unpacked_package(root, inner=ELF, drivers=DRIVERS):
    """The layout and headers of a kernel's package. Returns its vmlinuz."""
    payload = lzma.compress(inner) + struct.pack("<I", len(inner))
    head = bytearray(1024)
    head[0x1F1], head[0x202:0x206], head[0x300:0x309] = 1, b"HdrS", b"9.9-test "
    struct.pack_into("<H", head, 0x20E, 0x100)
    struct.pack_into("<II", head, 0x248, 0, len(payload))
    (root / "boot").mkdir(parents=True)
    (root / "boot/vmlinuz").write_bytes(head + payload)
    modules = root / "lib/modules/9.9-test"
    modules.mkdir(parents=True)
    (modules / "modules.builtin").write_text("a/virtio.ko\nb/ext4.ko\nc/crc32c_generic.ko\n")
    for name, needs in drivers.items():
        content = f"{name}\0depends={needs}\0".encode()
        content += b"signature" + struct.pack(">8xI", 9) + b"~Module signature appended~\n"
        (modules / name).write_bytes(pack(content, (modules / name).suffix))
    return root / "boot/vmlinuz"


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setenv("HUTCH_VM_IMAGE", str(tmp_path / "image"))
    return tmp_path / "image"


@pytest.fixture
def busybox():
    path = shutil.which("busybox")
    if not path or subprocess.run(["ldd", path], capture_output=True).returncode == 0:
        pytest.skip("there is no static busybox, and these tests fetch nothing")
    return path


def build(*flags):
    command = [sys.executable, "-m", "hutch", "image", "build", "vm", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True)


def test_busybox_unpacks_what_is_archived(tmp_path, busybox):
    chance = random.Random(7)
    files = {"d/" + "n" * size: chance.randbytes(chance.randrange(9)) for size in range(1, 30)}
    archive = cpio.archive({"d": None, **files})
    subprocess.run([busybox, "cpio", "-i"], input=archive, cwd=tmp_path, check=True)
    assert {f"d/{path.name}": path.read_bytes() for path in (tmp_path / "d").iterdir()} == files


def test_modules_come_unpacked_and_unsigned_after_those_that_they_need(tmp_path):
    modules = LinuxKernel(unpacked_package(tmp_path)).modules(
        ["9pnet_virtio", "9p", "virtio_console"]
    )
    assert list(modules) == ["9pnet", "9pnet_virtio", "net_fs", "9p", "virtio_console"]
    assert modules["virtio_console"] == b"virtio_console.ko.gz\0depends=virtio\0"
    assert modules["9pnet_virtio"] == b"9pnet_virtio.ko.xz\0depends=9pnet,virtio\0"


def test_a_kernel_is_unpacked_only_if_qemu_can_start_it_so(tmp_path):
    assert LinuxKernel(unpacked_package(tmp_path / "with")).bootable() == ELF
    without = unpacked_package(tmp_path / "without", inner=b"\x7fELF")
    assert LinuxKernel(without).bootable() == without.read_bytes()


def test_a_rebuild_replaces_the_image_and_a_failed_one_keeps_it(tmp_path, place, busybox):
    for name in ("first", "second"):
        kernel = unpacked_package(tmp_path / name, inner=ELF + name.encode())
        assert build("--kernel", kernel).returncode == 0
    (tmp_path / "text").write_text("no kernel")
    cut = unpacked_package(tmp_path / "cut")
    cut.write_bytes(cut.read_bytes()[:-20])
    for bad, complaint in {
        tmp_path / "text": "not an x86 kernel",
        tmp_path / "absent": "No such file",
        cut: "is damaged",
        unpacked_package(tmp_path / "cloud", drivers={}): "has no virtio_mmio driver",
        shutil.copy(kernel, tmp_path): "the modules of",
    }.items():
        done = build("--kernel", bad)
        assert (done.returncode, complaint in done.stderr) == (125, True), done.stderr
    assert image.load().kernel.read_bytes() == ELF + b"second"
    assert len(os.listdir(place)) == 4


@pytest.mark.parametrize(
    "manifest", [None, "{", "[]", '{"version": 1, "kernel": "/etc/passwd", "initramfs": "."}']
)
def test_a_missing_or_damaged_image_names_the_fix(place, manifest):
    if manifest:
        place.mkdir()
        (place / "image.json").write_text(manifest)
    with pytest.raises(hutch.BackendUnavailableError, match="run `hutch image build vm`"):
        image.load()


def test_a_newer_image_is_refused_untouched(place):
    place.mkdir()
    (place / "image.json").write_text(newer := json.dumps({"version": 2}))
    with pytest.raises(hutch.BackendUnavailableError, match="newer hutch"):
        image.load()
    assert "newer hutch" in build().stderr
    assert [path.read_text() for path in place.iterdir()] == [newer]


@pytest.mark.parametrize(
    ("accel", "variable", "usable", "expected"),
    [
        (None, "", True, True),
        (None, "", False, False),
        (None, " TCG", True, False),
        ("tcg", "kvm", True, False),
        ("kvm", "tcg", True, True),
        ("kvm", "", False, "cannot use"),
        (None, "hvf", True, "unknown HUTCH_VM_ACCEL"),
    ],
)
def test_the_choice_of_accelerator(tmp_path, monkeypatch, accel, variable, usable, expected):
    monkeypatch.setattr(backend, "KVM_DEVICE", os.devnull if usable else str(tmp_path / "absent"))
    monkeypatch.setenv("HUTCH_VM_ACCEL", variable)
    if isinstance(expected, bool):
        assert hutch.MicroVM(accel)._uses_kvm() is expected
    else:
        with pytest.raises(hutch.BackendUnavailableError, match=expected):
            hutch.MicroVM(accel)._uses_kvm()


def test_an_unknown_accelerator_is_refused():
    with pytest.raises(hutch.PolicyError, match="did you mean 'kvm'"):
        hutch.MicroVM(accel="kvn")


def test_a_machine_has_room_for_a_compiler_only_if_one_may_run():
    def memory(**spec):
        return machine.QemuMachine.of(Spec(hutch.Policy(), **spec), kvm=False).memory

    script = memory(single_use=True, language="python")
    assert 256 * 2**20 < script < 2**30 < memory(single_use=True, language="c") == memory()
