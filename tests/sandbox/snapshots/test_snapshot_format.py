"""The snapshot reader, on archives that other programs wrote. No sandbox is needed."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import tarfile
import tracemalloc

import pytest
from hypothesis import assume, given, strategies as st
from support_snapshots import archive, member

import hutch
from hutch._model.operations import Entry, content_length
from hutch._sandbox.snapshots import snapshot_file

ROOM = 2**20


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("format") / "state.tar"


def read(path, content=None):
    if content is not None:
        path.write_bytes(content)
    return list(snapshot_file.read_items(str(path), (), ROOM, 2 * ROOM))


def write(path, items):
    writer = snapshot_file.SnapshotWriter(str(path), ())
    writer.take(items)
    writer.commit()
    return path.read_bytes()


@pytest.fixture(scope="module")
def sound(path):
    folder, link = Entry("é" * 60, "directory"), Entry("link", "symlink", target="/" + "t" * 200)
    plain = [Entry(f"{folder.path}/f", "file", 5, 1.5), b"hello"]
    return write(path, [folder, *plain, link, Entry("résumé", "file", 9000), 4096, b"hi", 4902])


letters = st.characters(exclude_categories=["Cs"], exclude_characters="/\0") | st.just("\udcff")
names = st.text(letters, min_size=1, max_size=60).filter(lambda name: name not in (".", ".."))


@st.composite
def workspaces(draw):
    items, folders, files = [], [""], []
    for name in draw(st.lists(names, unique=True, max_size=6)):
        path = draw(st.sampled_from(folders)) + name
        fields = {"mtime": draw(st.floats(-1e9, 1e11)), "mode": draw(st.integers(0, 0o777))}
        match draw(st.sampled_from(["file", "directory", "symlink", "twin", "sparse"])):
            case "directory":
                folders.append(f"{path}/")
                items.append(Entry(path, "directory", **fields))
            case "symlink":
                items.append(Entry(path, "symlink", target=f"../{draw(names)}/", **fields))
            case "twin" if files:
                items.append(Entry(path, "file", twin=draw(st.sampled_from(files)), **fields))
            case "sparse":
                parts = draw(st.lists(st.integers(1, 2**40), min_size=1, max_size=60))
                content = [piece for hole in parts for piece in (hole, b"data")]
                content = content[: len(content) - draw(st.booleans())]
                items += [
                    Entry(path, "file", sum(map(content_length, content)), **fields),
                    *content,
                ]
            case _:
                files.append(path)
                content = draw(st.sampled_from([b"", b"x", bytes(512), b"y" * 513]))
                items += [Entry(path, "file", len(content), **fields), *filter(None, [content])]
    return items


@pytest.mark.fuzz
@given(workspaces())
def test_what_is_written_is_read_back_and_tarfile_agrees(path, items):
    written = write(path, items)
    assert read(path) == items
    with tarfile.open(fileobj=io.BytesIO(written), encoding="utf-8") as tar:
        paths = [f"workspace/{each.path}" for each in items if isinstance(each, Entry)]
        assert tar.getnames() == ["hutch-snapshot.json", *paths, "end.json"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_truncation_is_refused(path, sound, pack):
    whole = pack(sound)
    assert len(read(path, whole)) == 8
    for length in {*range(0, len(whole), 64), *range(len(whole) - 12, len(whole))}:
        with pytest.raises(hutch.PolicyError, match=r"cut short|damaged"):
            read(path, whole[:length])


def flips(content, places):
    for place, bit in places:
        yield content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :]


def test_a_flipped_bit_anywhere_is_refused(path, sound):
    """Each bit of every byte but the zeros, and one bit of each of those."""
    places = [
        (place, bit)
        for place, byte in enumerate(sound)
        for bit in (range(8) if byte else [place % 8])
    ]
    assert read(path, sound)
    with open(path, "wb", buffering=0) as file:
        for damaged in flips(sound, places):
            os.pwrite(file.fileno(), damaged, 0)
            with pytest.raises(hutch.PolicyError):
                read(path)


def test_a_flipped_bit_in_a_gzipped_one_changes_nothing_unnoticed(path, sound):
    """Gzip has fields that mean nothing here, such as a time."""
    items, packed = read(path, sound), gzip.compress(sound)
    for damaged in flips(packed, [(place, place % 8) for place in range(len(packed))]):
        with contextlib.suppress(hutch.PolicyError):
            assert read(path, damaged) == items


def test_a_damaged_list_of_packages_is_refused_before_it_is_used(path):
    snapshot_file.SnapshotWriter(str(path), ["pandas==2.*"]).commit()
    path.write_bytes(path.read_bytes().replace(b"pandas", b"qandas"))
    with pytest.raises(hutch.PolicyError, match="damaged"):
        hutch.Sandbox(snapshot=path)


@pytest.mark.fuzz
@given(st.data())
def test_damage_is_refused(path, sound, data):
    damaged = bytearray(sound)
    in_use = [place for place, byte in enumerate(sound) if byte]
    for place in data.draw(st.lists(st.sampled_from(in_use), min_size=1, max_size=3)):
        damaged[place] = data.draw(st.integers(0, 255))
    assume(damaged != sound)
    with pytest.raises(hutch.PolicyError):
        read(path, bytes(damaged))


steps = st.sampled_from(["a", "b", "A", "..", ".", ""])
paths = st.lists(steps, min_size=1, max_size=3).map("/".join)
kinds = st.sampled_from([tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE])


@pytest.mark.fuzz
@given(st.lists(st.tuples(paths, kinds, paths), max_size=4))
def test_no_entry_is_ever_given_out_that_passes_through_a_link_or_leaves(path, members):
    path.write_bytes(
        archive(
            *(member(name, type=kind, linkname=f"workspace/{to}") for name, kind, to in members)
        )
    )
    types = {"": "directory"}
    try:
        for entry in snapshot_file.read_items(str(path), (), ROOM, 2 * ROOM):
            folder, _, name = entry.path.rpartition("/")
            assert types[folder] == "directory"
            assert name in ("a", "b", "A")
            assert entry.path[0] != "/"
            assert entry.path not in types
            assert entry.twin is None or types[entry.twin] == "file"
            types[entry.path] = entry.type
    except hutch.PolicyError:
        assert len(types) <= len(members)


def header(name="workspace/a", **fields):
    info = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf(tarfile.GNU_FORMAT)


def extended(records):
    return header(type=tarfile.XHDTYPE, size=len(records)) + records.ljust(512, b"\0") + header()


def sparse(layout, data=b"", *, realsize=100, kind=tarfile.REGTYPE, stored=None):
    content = layout + bytes(-len(layout) % 512) + data
    fields = {"major": "1", "minor": "0", "name": "workspace/a", "realsize": str(realsize)}
    info = tarfile.TarInfo("GNUSparseFile.0/1")
    info.type, info.size = kind, len(content) if stored is None else stored
    info.pax_headers = {f"GNU.sparse.{key}": value for key, value in fields.items()}
    return info.tobuf(tarfile.PAX_FORMAT) + content + bytes(-len(content) % 512)


START = archive()[:1024]
NO_PACKAGES = {"version": 2, "packages": [], "sha256": hashlib.sha256().hexdigest()}
START_2 = archive(manifest=json.dumps(NO_PACKAGES).encode())[:1024]

numbers = st.sampled_from([-1, 0, 1, 512, 2**31, 2**63, 2**80])
values = st.sampled_from([b"workspace/b", b"workspace/../b", b"nan", b"1e999", b"9" * 400])
keys = st.sampled_from([b"path", b"linkpath", b"size", b"mtime", b"other"])


@st.composite
def blocks(draw):
    """Headers with a right checksum, which damage at random would hardly ever leave."""
    if draw(st.integers(0, 3)) == 0:
        lines = st.lists(numbers.map(b"%d".__mod__) | st.binary(max_size=2), max_size=5)
        sizes = {"realsize": draw(numbers), "stored": draw(st.none() | st.integers(0, 2**32))}
        return sparse(b"".join(line + b"\n" for line in draw(lines)), **sizes)
    if draw(st.booleans()):
        value = draw(values | numbers.map(b"%d".__mod__) | st.binary(max_size=4))
        record = b" %s=%s\n" % (draw(keys), value)
        return extended(b"%03d" % (len(record) + 3 + draw(st.integers(-1, 1))) + record)
    kind = draw(kinds | st.sampled_from([bytes([each]) for each in b"\x003467gxSLKV"]))
    fields = {"size": draw(st.just(0) | numbers), "mtime": draw(numbers), "linkname": "workspace/a"}
    name = draw(st.sampled_from(["end.json", "workspace/a"]) | paths.map("workspace/".__add__))
    return header(name, type=kind, mode=draw(st.sampled_from([0o644, 0o4755])), **fields)


@pytest.mark.fuzz
@pytest.mark.parametrize("start", [START, START_2], ids=["1", "2"])
@given(st.lists(blocks(), max_size=4), st.sampled_from([bytes, gzip.compress]))
def test_whatever_the_headers_claim_memory_is_bounded_and_the_error_is_hutchs(
    path, start, parts, pack
):
    path.write_bytes(pack(b"".join([start, *parts, bytes(2048)])))
    tracemalloc.start()
    try:
        with pytest.raises(hutch.PolicyError):  # since none has a right end.json
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 3 * ROOM
    finally:
        tracemalloc.stop()


DEEP = [member("/".join("d" * depth), type=tarfile.DIRTYPE) for depth in range(1, 259)]
REFUSED = {
    "parent": (archive(member("../a")), "not a plain path"),
    "dots": (archive(member("..", type=tarfile.DIRTYPE)), "not a plain path"),
    "behind a link": (
        archive(member("a", type=tarfile.SYMTYPE, linkname="/etc"), member("a/b")),
        "not in a folder that came before",
    ),
    "absolute": (archive(member("/etc/a")), "not a plain path"),
    "elsewhere": (START + header("/etc/a"), "not below workspace/"),
    "device": (archive(member("a", type=tarfile.CHRTYPE)), "not a plain file"),
    "fifo": (archive(member("a", type=tarfile.FIFOTYPE)), "not a plain file"),
    "set-uid": (archive(member("a", mode=0o4755)), "set-uid"),
    "twice": (archive(member("a"), member("a")), "comes twice"),
    "hard link out": (archive(member("a", type=tarfile.LNKTYPE, linkname="/etc/a")), "hard link"),
    "empty link": (archive(member("a", type=tarfile.SYMTYPE)), "usable target"),
    "long name": (archive(member("n" * 256)), "too long"),
    "deep": (archive(*DEEP), "256 deep"),
    "huge file": (START_2 + header(size=2**50), "more than 1m; raise disk="),
    "huge file in version 1": (START + header(size=2**50), "more than 2m; raise disk="),
    "too much data in version 1": (archive(member("a", b"x" * (ROOM + 1))), "more than 1m"),
    "many files": (archive(*map(member, map(str, range(321)))), "320 files"),
    "negative size": (START + header(size=-512), "impossible size"),
    "timeless": (START + extended(b"13 mtime=nan\n"), "impossible size or time"),
    "endless time": (START + header(mtime=2**70), "impossible size or time"),
    "NUL": (START + extended(b"22 path=workspace/a\0b\n"), "not a plain path"),
    "another sparse format": (START_2 + extended(b"22 GNU.sparse.major=0\n"), "damaged"),
    "sparse in version 1": (START + sparse(b"0\n"), "cannot be sparse"),
    "sparse folder": (START_2 + sparse(b"0\n", kind=tarfile.DIRTYPE), "not a plain file"),
    "sparse and endless": (START_2 + sparse(b"0\n", realsize=2**63), "impossible size"),
    "data past the end": (START_2 + sparse(b"1\n99\n2\n", b"ab"), "damaged"),
    "data that overlaps": (START_2 + sparse(b"2\n0\n2\n1\n2\n", b"abcd"), "damaged"),
    "data that is not mapped": (START_2 + sparse(b"1\n0\n1\n", b"ab"), "damaged"),
    "endless number": (START_2 + sparse(b"1" * 2000), "damaged"),
    "endless map": (START_2 + sparse(b"99999999\n"), "more holes than fit in 1m"),
    "too much sparse data": (
        START_2 + sparse(b"1\n0\n2000000\n", realsize=2**40, stored=2000512),
        "more than 1m",
    ),
    "record of no length": (START + extended(b"0 path=a\n"), "extended header"),
    "huge extension": (START + header(type=tarfile.XHDTYPE, size=2**40), "of over"),
    "chain of extensions": (START + header(type=tarfile.XHDTYPE) * 2000, "not a plain file"),
    "huge manifest": (header("hutch-snapshot.json", size=2**40), "of over"),
    "nested manifest": (archive(manifest=b"[" * 100_000), "damaged"),
    "no version": (archive(manifest=b'{"version": true, "packages": []}'), "no version"),
    "bad packages": (archive(manifest=b'{"version": 1, "packages": [1]}'), "list of packages"),
    "newer": (archive(manifest=b'{"version": 3}'), "version 3.*upgrade hutch"),
    "another tar": (header() + bytes(1024), "does not begin with hutch-snapshot.json"),
    "text": (b"hello\n" * 200, "no tar file"),
    "changed": (archive(member("a", b"hello")).replace(b"hello", b"jello"), "end.json says"),
    "appended to": (archive() + header(), "goes on after"),
    "endless padding": (gzip.compress(archive() + bytes(2**22)), "goes on after"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_unfit_archive_is_refused_with_its_cause(path, name):
    content, cause = REFUSED[name]
    with pytest.raises(hutch.PolicyError, match=cause):
        read(path, content)


def test_zeros_of_version_1_become_holes(path):
    content = b"head".ljust(ROOM + 8192, b"\0") + b"tail"
    _, *pieces = read(path, archive(member("a", content)))
    assert pieces == [content[:4096], ROOM - 4096, 8192, b"tail"]


def test_written_notes_are_those_of_version_2(path):
    writer = snapshot_file.SnapshotWriter(str(path), ["pandas==2.*", "npm:lodash@4"])
    writer.take([Entry("a", "file", 2), b"hi"])
    writer.commit()
    with tarfile.open(path) as tar:
        notes = [json.load(tar.extractfile(name)) for name in ("hutch-snapshot.json", "end.json")]
        sealed = path.read_bytes()[: tar.getmember("end.json").offset_data]
    assert notes == [
        {
            "version": 2,
            "packages": ["pandas==2.*", "npm:lodash@4"],
            "sha256": hashlib.sha256(b"pandas==2.*\nnpm:lodash@4").hexdigest(),
        },
        {"sha256": hashlib.sha256(sealed).hexdigest()},
    ]
