"""Holes stay holes, wherever a file is copied. Each backend has a conformance check as well."""

import gzip
import os
import subprocess
import tarfile

import pytest
from hypothesis import given, strategies as st
from support_snapshots import archive, member

import hutch
from hutch._os import sparse_files

pytestmark = pytest.mark.usefixtures("native", "holes_can_be_found")

MIB = 2**20
SPARSE = "printf head > a; truncate -s 50M a; printf middle >> a; truncate -s 100M a"
FACTS = "stat -c %s a; head -c 4 a; tail -c +52428801 a | head -c 6; du -k a"
AS_MADE = f"{100 * MIB}\nheadmiddle8\ta\n"


def filled(pieces):
    return b"".join(bytes(piece) for piece in pieces)


def test_an_ordinary_user_opens_what_was_saved(ordinary_user):
    code = f"""if True:
        import hutch
        for backend in ("native", "landlock"):
            with hutch.Sandbox(backend=backend) as box:
                box.exec({SPARSE!r}).check()
                box.snapshot("state.tar")
            with hutch.Sandbox(backend=backend, snapshot="state.tar") as box:
                print(box.exec({FACTS!r}).stdout, end="")
    """
    done = ordinary_user.run("-c", code)
    assert (done.stdout, done.stderr) == (AS_MADE * 2, "")


@pytest.mark.parametrize("name", ["state.tar", "state.tgz"])
def test_a_terabyte_of_holes_costs_nothing(tmp_path, name):
    with hutch.Sandbox() as box:
        box.exec("truncate -s 1T a; echo end >> a; ln a twin; truncate -s 1T only-holes").check()
        box.snapshot(tmp_path / name)
    assert (tmp_path / name).stat().st_size < 20_000
    with hutch.Sandbox(snapshot=tmp_path / name) as box, box.fork() as copy:
        said = copy.exec("stat -c '%s %h' a only-holes; tail -c 4 twin").stdout
    assert said == f"{2**40 + 4} 2\n{2**40} 1\nend\n"


def test_a_file_of_many_holes_fills_the_same_disk_again(tmp_path):
    scatter = "f = open('a', 'wb')\nfor n in range(2000): f.seek(n << 20); f.write(b'%d' % n)"
    check = "f = open('a', 'rb')\nfor n in range(2000): f.seek(n << 20); print(f.read(4))"
    with hutch.Sandbox(disk="8m") as box:
        box.run(scatter).check()
        expected = box.run(check).check().stdout
        box.snapshot(tmp_path / "state.tar")
    with hutch.Sandbox(disk="8m", snapshot=tmp_path / "state.tar") as box:
        assert box.run(check).stdout == expected


def test_tar_and_tarfile_read_a_sparse_file_of_a_snapshot(tmp_path):
    with hutch.Sandbox() as box:
        box.exec("printf head > é; truncate -s 1M é; printf tail >> é; echo next > z").check()
        box.snapshot(tmp_path / "state.tar")
    expected = [b"head".ljust(MIB, b"\0") + b"tail", b"next\n"]
    with tarfile.open(tmp_path / "state.tar") as tar:
        assert [tar.extractfile(f"workspace/{name}").read() for name in "éz"] == expected
    subprocess.run(["tar", "xf", "state.tar"], cwd=tmp_path, check=True)
    assert [(tmp_path / "workspace" / name).read_bytes() for name in "éz"] == expected


def test_version_1_with_zeros_for_holes_opens_under_the_settings_that_saved_it(tmp_path):
    content = (b"head".ljust(50 * MIB, b"\0") + b"middle").ljust(100 * MIB, b"\0")
    (path := tmp_path / "state.tgz").write_bytes(gzip.compress(archive(member("a", content)), 1))
    with hutch.Sandbox(snapshot=path) as box:
        assert box.exec(FACTS).stdout == AS_MADE


def test_a_downloaded_file_can_be_uploaded_again(tmp_path):
    with hutch.Sandbox() as box:
        box.exec(SPARSE).check()
        box.files.download("a", tmp_path)
    assert (tmp_path / "a").stat().st_blocks * 512 < MIB
    events = []
    with hutch.Sandbox(files={"seeded": tmp_path / "a"}, on_event=events.append) as box:
        box.files.upload(tmp_path / "a")
        assert box.exec(f"cmp a seeded && {FACTS}").stdout == AS_MADE
    assert [each.size for each in events if type(each).__name__ == "FileWritten"] == [100 * MIB]


def test_a_file_that_the_file_system_cannot_hold_is_refused(landlock, tmp_path):
    with open(tmp_path / "probe", "wb") as probe, pytest.raises(OSError):
        probe.truncate(2**62)
        pytest.skip("this file system holds a file of any length")
    with hutch.Sandbox(backend="native") as box:
        box.exec(f"truncate -s {2**62} a").check()
        box.snapshot(tmp_path / "state.tar")
    with pytest.raises(hutch.PolicyError, match="no room for 'a'"):
        hutch.Sandbox(backend="landlock", snapshot=tmp_path / "state.tar").start()


def test_a_sparse_file_that_shrinks_is_not_made_up_with_a_hole(tmp_path):
    with open(tmp_path / "a", "wb") as file, open(tmp_path / "a", "rb") as reader:
        os.pwrite(file.fileno(), b"x" * 4096, 0)
        os.pwrite(file.fileno(), b"y", MIB)
        pieces = sparse_files.read_sparse(reader.fileno(), MIB + 1, MIB)
        assert [next(pieces), next(pieces)] == [0, b"x" * 4096]
        file.truncate(8192)
        assert list(pieces) == [4096]


@pytest.mark.fuzz
@given(st.lists(st.sampled_from([b"x", bytes(1), bytes(4095), bytes(4096)]), min_size=1))
def test_zeros_made_holes_are_the_same_content(parts):
    data = b"".join(parts)
    pieces = list(sparse_files.with_holes(data))
    assert filled(pieces) == data
    blocks = [data[start : start + 4096] for start in range(0, len(data), 4096)]
    assert sum(p for p in pieces if isinstance(p, int)) == 4096 * blocks.count(bytes(4096))
