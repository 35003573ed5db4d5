"""Upload a git project, run its tests, fix it, commit in the shell, and download the result.

    python examples/fix_a_project.py [--backend docker --image IMAGE]

The sandbox needs git and pytest.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import hutch

AUTHOR = ["-c", "user.name=example", "-c", "user.email=example@example.org"]


def make_project(folder: Path) -> None:
    folder.mkdir()
    (folder / ".gitignore").write_text("__pycache__/\n")
    (folder / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    (folder / "test_calc.py").write_text(
        "from calc import add\n\n\ndef test_add():\n    assert add(2, 3) == 5\n"
    )
    for step in (["init", "-q"], ["add", "."], [*AUTHOR, "commit", "-qm", "Add calc"]):
        subprocess.run(["git", "-C", folder, *step], check=True)


def run_tests(box: hutch.Sandbox) -> hutch.Result:
    return box.exec("python -B -m pytest -q", on_stdout=lambda text: print(text, end=""))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend")
    parser.add_argument("--image")
    options = vars(parser.parse_args())

    with tempfile.TemporaryDirectory() as scratch, hutch.Sandbox(**options) as box:
        before, after = Path(scratch, "before"), Path(scratch, "after")
        make_project(before)
        box.files.upload(before)
        print("before:", run_tests(box).status)

        box.files.write("calc.py", box.files.read_text("calc.py").replace("a - b", "a + b"))
        print("after:", run_tests(box).check().status)

        shell = box.shell()
        shell.run("git config user.name example && git config user.email example@example.org")
        print(shell.run("git commit -qam 'Fix add' && git log --format=%s").check().stdout, end="")

        # Its .git is the code's work now, so read the files, but do not run git on it out here.
        box.files.download(".", after)
        print((after / "calc.py").read_text(), end="")


if __name__ == "__main__":
    main()
