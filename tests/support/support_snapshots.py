"""Version 1 of the snapshot format, written from its description and without hutch."""

import io
import json
import tarfile
import zlib


def member(path, content=b"", *, top="workspace/", **fields):
    info = tarfile.TarInfo(top + path)
    info.size = len(content)
    for name, value in fields.items():
        setattr(info, name, value)
    return info, content


def archive(*members, manifest=b'{"version": 1, "packages": []}'):
    checksum = zlib.crc32(b"".join(content for _, content in members))
    seal = json.dumps({"entries": len(members), "crc32": checksum}).encode()
    first, last = member("hutch-snapshot.json", manifest, top=""), member("end.json", seal, top="")
    written = io.BytesIO()
    with tarfile.open(fileobj=written, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for info, content in (first, *members, last):
            tar.addfile(info, io.BytesIO(content))
    return written.getvalue()
