"""Warnings on the stderr of hutch's own programs."""

import subprocess
import sys

_WARN = """
import logging
from hutch._cli import main
main(["workspace", "list", "--backend", "native"])
logging.getLogger("hutch").warning("one %s", "\\x1b[2J\\r\\ntwo")
logging.getLogger("hutch").info("unasked")
"""


def test_each_line_of_a_warning_is_marked_and_escaped():
    done = subprocess.run([sys.executable, "-c", _WARN], capture_output=True, check=True)
    assert done.stderr == b"hutch: one \\x1b[2J\\r\nhutch: two\n"
