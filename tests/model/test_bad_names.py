import pytest

import hutch

pytestmark = pytest.mark.usefixtures("native")


def test_names_that_no_file_system_takes_are_refused_before_anything_runs():
    with pytest.raises(hutch.PolicyError, match="255 bytes"):
        hutch.run_file("a" * 300 + ".py", content="print(1)")
    with pytest.raises(hutch.PolicyError, match="255 bytes"):
        hutch.run("print(1)", workdir="/" + "a" * 300)


def test_collect_leaves_out_paths_too_long_to_use():
    code = """
import os
open("near.png", "w").close()
for _ in range(20):
    os.mkdir("d" * 255)
    os.chdir("d" * 255)
open("far.png", "w").close()
"""
    result = hutch.run(code, collect=["**/*.png"]).check()
    assert (list(result.files), result.files_skipped) == (["near.png"], ("**/*.png",))
