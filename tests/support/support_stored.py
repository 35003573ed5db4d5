"""The samples in stored/, each in the folder of its format's version. Never change one.

The release that had that version wrote them. Git keeps no modes, times or empty folders, so a
folder that hutch stored is kept as a tar file.
"""

import json
from pathlib import Path

STORED = Path(__file__).parents[1] / "stored"

_USUAL = 1700000000.5
TREE = {
    # path: (mode, time, a file's content as Latin-1 or a link's target)
    ".nothing": ("-r--r--r--", _USUAL, ""),
    "absolute": ("lrwxrwxrwx", _USUAL, "/usr/bin/env"),
    "bin": ("drwxr-xr-x", _USUAL, None),
    "bin/run": ("-rwxr-x---", _USUAL, "#!/bin/sh\necho hi\n"),
    "caf\udce9": ("-rw-r--r--", _USUAL, "latin\n"),
    "closed": ("dr-x------", _USUAL, None),
    "closed/kept": ("-rw-r--r--", _USUAL, "inside\n"),
    "dangling": ("lrwxrwxrwx", _USUAL, "nowhere"),
    "données": ("drwxr-xr-x", _USUAL, None),
    "données/up": ("lrwxrwxrwx", _USUAL, "../résumé.txt"),
    "données/日本語": ("drwxr-xr-x", _USUAL, None),
    "données/日本語/also empty": ("drwxr-xr-x", _USUAL, None),
    "données/日本語/raw 🙂.bin": ("-rw-------", _USUAL, "\0\1\2\xff"),
    "empty": ("drwx------", 1234567890.123456, None),
    "link": ("lrwxrwxrwx", _USUAL, "bin/run"),
    "n" * 150: ("-rw-r--r--", _USUAL, "long\n"),
    "résumé.txt": ("-rw-r--r--", 86400, "caf\xc3\xa9\r\n"),
    "sparse": ("-rw-r--r--", _USUAL, "head".ljust(65536, "\0") + "tail"),
    "twin": ("-rwxr-x---", _USUAL, "#!/bin/sh\necho hi\n"),
}
"""What each sample of a workspace holds. "twin" is a hard link to "bin/run"."""

_DESCRIBE = """
import json, os, pathlib, stat
def describe(path):
    status = path.lstat()
    if path.is_symlink():
        content = os.readlink(path)
    else:
        content = None if path.is_dir() else path.read_bytes().decode("latin-1")
    return stat.filemode(status.st_mode), round(status.st_mtime, 6), content
assert os.path.samefile("twin", "bin/run")
print(json.dumps({str(path): describe(path) for path in pathlib.Path().rglob("*")}))
"""


def assert_whole(box):
    """The code sees all of `TREE`, and can add to it."""
    seen = json.loads(box.run(_DESCRIBE).check().stdout)
    assert {path: tuple(facts) for path, facts in seen.items()} == TREE
    assert box.exec("./link && echo more >> résumé.txt && touch empty/new").check().stdout == "hi\n"
