"""Telling a host whose disk is full from code that has failed."""

import subprocess
import sys

NEARLY_OUT_OF_INODES = """
import os, sys
from hutch._os.disk_space import has_no_room

folder, answers = sys.argv[1], [has_no_room(sys.argv[1])]
for number in range(os.statvfs(folder).f_favail - 5):
    os.mkdir(f"{folder}/{number}")
print(*answers, has_no_room(folder))
"""


def test_a_few_inodes_that_another_sandbox_has_just_freed_are_no_room(native, tmp_path):
    script = 'mount -t tmpfs -o nr_inodes=200 tmpfs "$1" && exec "$2" -c "$3" "$1"'
    command = ["unshare", "-rm", "sh", "-c", script, "-", tmp_path, sys.executable]
    assert subprocess.check_output([*command, NEARLY_OUT_OF_INODES], text=True) == "False True\n"
