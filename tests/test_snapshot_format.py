"""The snapshot reader, on archives that other programs wrote. No sandbox is needed."""

import gzip
import io
import json
import tarfile
import tracemalloc
import zlib

import pytest
from hypothesis import given, strategies as st
from support_snapshots import archive, member

import hutch
from hutch._model.operations import Entry
from hutch._sandbox import snapshot_file

ROOM = 2**20


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("format") / "state.tar"


def read(path, content=None):
    if content is not None:
        path.write_bytes(content)
    return list(snapshot_file.read_items(str(path), (), ROOM))


def write(path, items):
    writer = snapshot_file.Writer(str(path), ())
    writer.take(items)
    writer.commit()
    return path.read_bytes()


@pytest.fixture(scope="module")
def sound(path):
    folder, link = Entry("é" * 60, "directory"), Entry("link", "symlink", target="/" + "t" * 200)
    return write(path, [folder, Entry(f"{folder.path}/f", "file", 5, 1.5), b"hello", link])


letters = st.characters(exclude_categories=["Cs"], exclude_characters="/\0") | st.just("\udcff")
names = st.text(letters, min_size=1, max_size=60).filter(lambda name: name not in (".", ".."))


@st.composite
def workspaces(draw):
    items, folders, files = [], [""], []
    for name in draw(st.lists(names, unique=True, max_size=6)):
        path = draw(st.sampled_from(folders)) + name
        fields = {"mtime": draw(st.floats(-1e9, 1e11)), "mode": draw(st.integers(0, 0o777))}
        match draw(st.sampled_from(["file", "directory", "symlink", "twin"])):
            case "directory":
                folders.append(f"{path}/")
                items.append(Entry(path, "directory", **fields))
            case "symlink":
                items.append(Entry(path, "symlink", target=f"../{draw(names)}/", **fields))
            case "twin" if files:
                items.append(Entry(path, "file", twin=draw(st.sampled_from(files)), **fields))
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
    assert len(read(path, whole)) == 4
    for length in {*range(0, len(whole), 64), *range(len(whole) - 12, len(whole))}:
        with pytest.raises(hutch.PolicyError, match=r"cut short|damaged"):
            read(path, whole[:length])


@pytest.mark.fuzz
@given(st.data())
def test_damage_is_refused_or_leaves_the_content_as_it_was(path, sound, data):
    damaged = bytearray(sound)
    in_use = [place for place, byte in enumerate(sound) if byte]
    for place in data.draw(st.lists(st.sampled_from(in_use), min_size=1, max_size=3)):
        damaged[place] = data.draw(st.integers(0, 255))
    try:
        items = read(path, bytes(damaged))
    except hutch.PolicyError:
        return
    assert [item for item in items if isinstance(item, bytes)] == [b"hello"]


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
        for entry in snapshot_file.read_items(str(path), (), ROOM):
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


START = archive()[:1024]

numbers = st.sampled_from([-1, 0, 1, 512, 2**31, 2**63, 2**80])
values = st.sampled_from([b"workspace/b", b"workspace/../b", b"nan", b"1e999", b"9" * 400])
keys = st.sampled_from([b"path", b"linkpath", b"size", b"mtime", b"other"])


@st.composite
def blocks(draw):
    """Headers with a right checksum, which damage at random would hardly ever leave."""
    if draw(st.booleans()):
        value = draw(values | numbers.map(b"%d".__mod__) | st.binary(max_size=4))
        record = b" %s=%s\n" % (draw(keys), value)
        return extended(b"%03d" % (len(record) + 3 + draw(st.integers(-1, 1))) + record)
    kind = draw(kinds | st.sampled_from([bytes([each]) for each in b"\x003467gxSLKV"]))
    fields = {"size": draw(st.just(0) | numbers), "mtime": draw(numbers), "linkname": "workspace/a"}
    name = draw(st.sampled_from(["end.json", "workspace/a"]) | paths.map("workspace/".__add__))
    return header(name, type=kind, mode=draw(st.sampled_from([0o644, 0o4755])), **fields)


@pytest.mark.fuzz
@given(st.lists(blocks(), max_size=4), st.sampled_from([bytes, gzip.compress]))
def test_whatever_the_headers_claim_memory_is_bounded_and_the_error_is_hutchs(path, parts, pack):
    path.write_bytes(pack(b"".join([START, *parts, bytes(2048)])))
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
    "huge file": (START + header(size=2**50), "more than 1m; raise disk="),
    "many files": (archive(*map(member, map(str, range(321)))), "320 files"),
    "negative size": (START + header(size=-512), "impossible size"),
    "timeless": (START + extended(b"13 mtime=nan\n"), "impossible size or time"),
    "endless time": (START + header(mtime=2**70), "impossible size or time"),
    "NUL": (START + extended(b"22 path=workspace/a\0b\n"), "not a plain path"),
    "sparse": (START + extended(b"22 GNU.sparse.major=1\n"), "extended header"),
    "record of no length": (START + extended(b"0 path=a\n"), "extended header"),
    "huge extension": (START + header(type=tarfile.XHDTYPE, size=2**40), "of over"),
    "chain of extensions": (START + header(type=tarfile.XHDTYPE) * 2000, "not a plain file"),
    "huge manifest": (header("hutch-snapshot.json", size=2**40), "of over"),
    "nested manifest": (archive(manifest=b"[" * 100_000), "damaged"),
    "no version": (archive(manifest=b'{"version": true, "packages": []}'), "no version"),
    "bad packages": (archive(manifest=b'{"version": 1, "packages": [1]}'), "list of packages"),
    "newer": (archive(manifest=b'{"version": 2}'), "version 2.*upgrade hutch"),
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


def test_written_notes_are_those_of_version_1(path):
    writer = snapshot_file.Writer(str(path), ["pandas==2.*"])
    writer.take([Entry("a", "file", 2), b"hi"])
    writer.commit()
    with tarfile.open(path) as tar:
        notes = [json.load(tar.extractfile(name)) for name in ("hutch-snapshot.json", "end.json")]
    manifest = {"version": 1, "packages": ["pandas==2.*"]}
    assert notes == [manifest, {"entries": 1, "crc32": zlib.crc32(b"hi")}]
