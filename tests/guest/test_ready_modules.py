"""Common standard modules come from the template. `ready_programs` checks that none can tell."""

import subprocess
import sys

import pytest
from support_needs import require_backend

import hutch
from hutch._guest.warm.ready_modules import NAMES

pytestmark = pytest.mark.usefixtures("native")

# The collector does not list what existed before the fork.
LIST_IMPORTED_HERE = f"""
import gc, sys, {", ".join(NAMES)}
new = set(map(id, gc.get_objects()))
print([name for name in {NAMES} if id(sys.modules[name].__spec__) in new])
"""


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_they_come_from_the_template(backend):
    require_backend(backend)
    assert hutch.run(LIST_IMPORTED_HERE, backend=backend).check().stdout == "[]\n"


@pytest.mark.parametrize(
    "before",
    [
        "import io, sys; sys.stdin = sys.stderr = io.StringIO()",
        "import sys; sys.setrecursionlimit(10**6)",
        "import sys; sys.path.insert(0, '/tmp'); sys.path.insert(0, 'missing')",
        "import importlib, dataclasses",
    ],
)
def test_and_still_do_after_what_programs_often_do(before):
    assert hutch.run(before + LIST_IMPORTED_HERE).check().stdout == "[]\n"


def test_a_preloaded_module_takes_those_that_it_needs_and_leaves_the_rest():
    code = "import sys; print('re' in sys.modules, 'json' in sys.modules)" + LIST_IMPORTED_HERE
    assert hutch.run(code, preload=["argparse", "re"]).check().stdout == "True False\n[]\n"


def test_a_lasting_sandbox_has_them_for_each_run():
    with hutch.Sandbox() as box:
        box.run("import random; random.mark = 1").check()
        code = LIST_IMPORTED_HERE + "print(hasattr(random, 'mark'))"
        assert box.run(code).check().stdout == "[]\nFalse\n"


def test_the_command_line_does_not_wait_for_them():
    command = [sys.executable, "-m", "hutch", "run", "--backend", "native", "-c"]
    assert "'typing'" in subprocess.check_output([*command, LIST_IMPORTED_HERE], text=True)


def test_each_run_draws_its_own_random_numbers():
    code = "import random; print(random.getrandbits(128))"
    assert len({hutch.run(code).check().stdout for _ in range(3)}) == 3


@pytest.mark.parametrize("finaliser", ["", "log = open('log', 'w')", "import atexit, logging"])
@pytest.mark.parametrize(
    "keeps_it",
    [
        "class Row:\n    def method(self): pass\ntyping.Optional[Row]",
        "@typing.overload\ndef function(): pass",
        "json.dumps = lambda value: ''",
        "json.JSONEncoder.default = lambda self, value: ''",
        "sys.excepthook = lambda *error: None",
        "os.getcwd = lambda: ''",
        "def fail(): 1 / 0\nfail()",
        "import dataclasses\n@dataclasses.dataclass\nclass Row: id: int\ncopyreg.pickle(Row, str)",
        "copyreg.pickle(range, lambda value: (range, ()))",
    ],
)
def test_a_kept_function_does_not_keep_a_database_open_at_exit(keeps_it, finaliser):
    code = f"""
import copyreg, json, os, sqlite3, sys, typing
{finaliser}
database = sqlite3.connect("rows.db")
database.executescript("pragma journal_mode=wal; create table rows(id)")
{keeps_it}
"""
    elsewhere = """
import shutil, sys, tempfile
shutil.move("rows.py", folder := tempfile.mkdtemp())
sys.path.append(folder)
import rows
"""
    for script in code, "import rows", elsewhere:
        for options in {"warm": False}, {}, {"preload": ["json", "sqlite3"]}:
            result = hutch.run(script, files={"rows.py": code}, collect=["rows.db*"], **options)
            assert list(result.files) == ["rows.db"], (script, options, result)


def test_a_file_that_the_code_hides_from_the_collector_is_flushed_at_exit():
    code = "import gc, os; log = open('log', 'w'); log.write('hi'); os.x = lambda: 1; gc.freeze()"
    assert hutch.run(code, collect="log").check().files == {"log": b"hi"}


def test_pythonpath_shadows_them():
    files = {"lib/bisect.py": "bisect = 'mine'"}
    code = "import random; print(random._bisect)"
    assert hutch.run(code, files=files, env={"PYTHONPATH": "lib"}).check().stdout == "mine\n"


def test_none_reads_the_environment_as_it_is_imported():
    """It would see the template's, and not the run's."""
    code = f"""
import os
type(os.environ).__getitem__ = type(os.environ).__iter__ = lambda *read: print(read[1:])
import {", ".join(NAMES)}
os.environ.get("CONTROL")
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "('CONTROL',)\n"
