"""Which interpreter the code gets, and what of it is in sight."""

import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from native_callers import need, output, put, sh

import hutch

pytest_plugins = ["native_callers"]
pytestmark = pytest.mark.usefixtures("native")

IDENTITY = "import marker, sqlite3, ssl, sys; print(sys.version, sys.prefix, marker.__file__)"
IS_WARM = "print('hutch._guest.zygote.native' in open('/proc/self/cmdline').read())"


def ask(python, code, **options):
    return subprocess.check_output([python, "-c", code], text=True, **options)


def install(python, files):
    purelib = ask(python, "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    put(Path(purelib), files)


def venv(path, base=sys.executable, **options):
    subprocess.run([base, "-m", "venv", "--without-pip", path], check=True, **options)
    install(path / "bin/python", {"marker.py": ""})
    return str(path / "bin/python")


def pyenv_python(*minors):
    root = os.environ.get("PYENV_ROOT", os.path.expanduser("~/.pyenv"))
    for minor in minors:
        for path in glob.glob(f"{root}/versions/3.{minor}.*/bin/python"):
            return path
    return pytest.skip(f"pyenv has no Python 3.x for x in {minors}")


def another_python():
    return pyenv_python(*(minor for minor in (14, 13, 12, 11) if minor != sys.version_info.minor))


def check_sees_itself(caller, code=IDENTITY):
    """Warm, cold and by name on PATH, the code gets what the caller has."""
    program = f"""
        with hutch.Sandbox(backend="native") as box:
            results = [box.exec([name, "-c", {code!r}]) for name in ("python", "python3")]
        results += [hutch.run({code!r}, warm=warm) for warm in (True, False)]
        print(*(result.stdout + result.stderr for result in results), sep="", end="")
    """
    assert caller.do(program) == caller.do(code) * 4
    assert caller.output(IS_WARM) == "True\n"


def test_a_venv_in_tmp(caller):
    caller.python = venv(caller.folder / "venv", caller.python)
    check_sees_itself(caller)
    assert caller.output("import marker; print('ok')", preload=["marker"], disk="1g") == "ok\n"


def test_the_callers_packages_are_read_only(caller):
    caller.python = venv(caller.folder / "venv", caller.python)
    assert "Read-only" in caller.run("import marker; open(marker.__file__, 'w')").stderr


def test_a_venv_that_only_its_owner_can_read(caller):
    caller.python = venv(caller.folder / "venv", caller.python, umask=0o077)
    subprocess.run(["chmod", "-R", "go-rwx", caller.folder], check=True)
    check_sees_itself(caller)


@pytest.mark.parametrize("place", [".", ".venv"])
def test_a_venv_does_not_expose_its_project(caller, place):
    top = caller.folder
    caller.python = venv(top / place, caller.python)
    put(top, dict.fromkeys([".env", "app.py", "lib/own.py", "bin/deploy", "src/a.py"], "# secret"))
    record = {"tool-1.dist-info/RECORD": "../../../bin/tool,,\n", "editable.pth": f"{top}/src\n"}
    install(caller.python, record)
    put(top / place, {"bin/tool": f"#!{caller.python}\nimport marker; print('tool')"})
    (top / place / "bin/tool").chmod(0o755)
    check_sees_itself(caller)
    assert caller.sh(f"grep -rl secret {top}; tool") == "tool\n"


def test_a_host_folder_over_the_callers_venv_gets_no_litter(own_caller):
    own_caller.python = venv(own_caller.folder / "venv")
    (own_caller.folder / "other").mkdir()
    with pytest.raises(hutch.PolicyError):
        own_caller.run("", write={"/tmp": own_caller.folder / "other"})
    assert not os.listdir(own_caller.folder / "other")


def test_a_uv_venv(own_caller):
    path = own_caller.folder / "venv"
    command = [need("uv"), "venv", "-q", "--offline", "--no-cache", "-p", sys.executable, path]
    subprocess.run(command, check=True)
    own_caller.python = str(path / "bin/python")
    install(own_caller.python, {"marker.py": ""})
    check_sees_itself(own_caller)


@pytest.mark.parametrize("minor", [11, 12, 13, 14])
def test_a_pyenv_python(own_caller, minor):
    own_caller.python = pyenv_python(minor)
    check_sees_itself(own_caller, "import pip, sqlite3, ssl, sys; print(sys.version, pip.__file__)")


@pytest.fixture
def conda_python():
    prefix = os.environ.get("HUTCH_TEST_CONDA") or pytest.skip(
        "HUTCH_TEST_CONDA does not name a conda environment with Python 3.11 or later"
    )
    return f"{prefix}/bin/python"


def test_a_conda_environment(own_caller, conda_python):
    own_caller.python = conda_python
    certificates = "len(open(ssl.get_default_verify_paths().openssl_cafile, 'rb').read())"
    check_sees_itself(own_caller, f"import pip, sqlite3, ssl; print(pip.__file__, {certificates})")


def test_an_ordinary_user_on_conda_is_held_to_memory(ordinary_caller, conda_python):
    ordinary_caller.python = conda_python
    code = "import time; b = b'x' * 2**28; time.sleep(20)"
    assert ordinary_caller.run(code, memory="32m").status == "memory_limit"


def test_packages_installed_with_user(ordinary_caller):
    caller = ordinary_caller
    caller.env["HOME"] = str(put(caller.folder, {".local/share/token": ""}))
    site = ask(caller.python, "import site; print(site.USER_SITE)", env=caller.env).strip()
    put(Path(site), {"marker.py": ""})
    check_sees_itself(caller)
    caller.sh(f"test ! -e {caller.folder}/.local/share")


def test_a_relative_folder_on_the_callers_path(folder):
    put(folder, {"vendor/site-packages/marker.py": ""})
    code = (
        "import sys, hutch; sys.path.append('vendor/site-packages'); print(hutch.run('').backend)"
    )
    assert ask(sys.executable, code, cwd=folder) == "native\n"


@pytest.mark.parametrize("form", ["path", "folder", "name"])
def test_python_names_another_interpreter(folder, monkeypatch, form):
    python = venv(folder / "venv", another_python())
    monkeypatch.setenv("PATH", f"{folder}/venv/bin:{os.environ['PATH']}")
    value = {"path": python, "folder": folder / "venv", "name": "python"}[form]
    assert output(f"{IDENTITY}; {IS_WARM}", python=value) == ask(python, IDENTITY) + "False\n"


@pytest.mark.parametrize("minors", [(6, 7), (8, 9, 10)])
def test_an_old_python_runs_and_preloads(minors):
    python, version = pyenv_python(*minors), "import sys; print(sys.version)"
    assert output(f"{version}; {IS_WARM}", python=python) == ask(python, version) + "False\n"
    assert (
        output("import sys; print('json' in sys.modules)", python=python, preload=["json"])
        == "True\n"
    )


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("no-such-python", "not on PATH"),
        ("/usr/bin/pyhton3", "does not exist"),
        ("/bin/true", "did not run as Python"),
        ("/bin/echo", "did not run as Python"),
        ("/etc/passwd", "is no program"),
        ("/etc", "does not exist"),
        ("", "non-empty"),
        (3.12, "text"),
    ],
)
def test_a_bad_python_is_refused(value, complaint):
    with pytest.raises(hutch.PolicyError, match=complaint):
        output("", python=value)


@pytest.mark.parametrize("base", [lambda: sys.executable, another_python], ids=["own", "another"])
def test_a_projects_venv_is_on_path(folder, base):
    python = venv(folder / ".venv", base())
    put(folder, {".venv/bin/tool": f"#!{python}\n{IDENTITY}"})
    (folder / ".venv/bin/tool").chmod(0o755)
    assert sh(f"tool; python -c '{IDENTITY}'", project=folder) == ask(python, IDENTITY) * 2


def test_the_callers_venv_may_be_the_projects(caller):
    caller.python = venv(caller.folder / ".venv", caller.python)
    assert caller.output(IDENTITY, project=caller.folder) == caller.do(IDENTITY)


def test_a_projects_venv_may_be_built_on_conda(folder, conda_python):
    python = venv(folder / ".venv", conda_python)
    assert sh(f"python -c '{IDENTITY}'", project=folder) == ask(python, IDENTITY)


def test_a_forged_venv_link_shows_nothing(folder):
    put(folder, {"private/bin/python": "", "private/lib/key": "", "project/.venv/bin/a": ""})
    (folder / "project/.venv/bin/python").symlink_to(folder / "private/bin/python")
    sh(f"test ! -e {folder}/private", project=folder / "project")


def test_preloaded_modules_are_already_imported():
    code = "import sys; print('decimal' in sys.modules)"
    assert (output(code, preload=["decimal"]), output(code)) == ("True\n", "False\n")


def test_a_missing_preload_is_named():
    with pytest.raises(hutch.PolicyError, match="no_such_module"):
        output("", preload=["no_such_module"])


def test_what_a_preload_prints_or_writes_reaches_no_run(own_caller):
    python = own_caller.python = venv(own_caller.folder / "venv")
    noisy = "import sys; print('x' * 10**6); print('y'); sys.stderr.write('z'); open('/tmp/c', 'w')"
    install(python, {"noisy.py": noisy})
    code = "import os; print(os.path.exists('/tmp/c'))"
    result = own_caller.run(code, preload=["noisy"])
    assert (result.stdout, result.stderr) == ("False\n", "")


@pytest.mark.parametrize("preload", [[], ["numpy", "numpy.random"]])
def test_numpy_fits_a_small_process_limit_and_is_seeded_afresh(preload):
    pytest.importorskip("numpy")
    code = "import numpy; a = numpy.random.rand(300, 300); print((a @ a).sum())"
    assert len({output(code, preload=preload, processes=1) for _ in range(2)}) == 2


@pytest.mark.parametrize(
    ("env", "code"),
    [
        ({"PYTHONHASHSEED": "7"}, "print(hash('a'))"),
        ({"TZ": "XYZ-9"}, "import time; print(time.tzname, time.localtime(0).tm_hour)"),
        ({"PYTHONPATH": "/a:/b"}, "import sys; print([p for p in sys.path if len(p) == 2])"),
        ({"PYTHONWARNINGS": "error"}, "import warnings; print(warnings.filters[0])"),
        ({"PYTHONOPTIMIZE": "2"}, "print(__debug__)"),
        ({"PYTHONIOENCODING": "latin-1"}, "import sys; print(sys.stdout.encoding)"),
        ({"PYTHONSAFEPATH": "1"}, "import sys; print(sys.flags.safe_path)"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_start_up_variables_take_effect(env, code):
    expected = ask(sys.executable, code, env=env)
    assert output(code, env=env) == expected
    with hutch.Sandbox() as box:
        assert box.run(code, env=env).stdout == expected


def test_a_cold_start_has_a_hash_seed_of_its_own():
    assert output(IS_WARM, warm=False) == "False\n"
    assert len({output("print(hash('a'))", warm=False) for _ in range(2)}) == 2


def test_node_from_a_version_managers_folder(own_caller):
    home = own_caller.folder
    prefix = home / ".nvm/versions/node/v1"
    put(home, {".npmrc": ""})
    put(prefix, {"include/node/node.h": "", "lib/node_modules/npm/cli": "#!/bin/sh\necho npm"})
    (prefix / "lib/node_modules/npm/cli").chmod(0o755)
    (prefix / "bin").mkdir()
    (prefix / "bin/npm").symlink_to("../lib/node_modules/npm/cli")
    shutil.copy(need("node"), prefix / "bin/node")
    if subprocess.run([prefix / "bin/node", "-e", ""], capture_output=True).returncode:
        pytest.skip("this Node does not run from a copy")
    own_caller.env |= {"HOME": str(home), "PATH": f"{prefix}/bin:{os.environ['PATH']}"}
    assert own_caller.output("console.log(process.execPath)", "node") == f"{prefix}/bin/node\n"
    assert own_caller.sh(f"npm; test ! -e {home}/.npmrc") == "npm\n"


def test_a_registered_language_runs_from_the_callers_path(own_caller):
    tools = put(own_caller.folder, {"shout": '#!/bin/sh\ntr a-z A-Z < "$1"', "private": ""})
    (tools / "shout").chmod(0o755)
    own_caller.env["PATH"] += f":{tools}"
    program = """
        hutch.run("")
        hutch.register_language(hutch.Language("shout", [".txt"], ["shout", "{script}"]))
        print(hutch.run("hello", "shout").stdout)
        print(hutch.run(f"ls {os.getcwd()}", "bash").stdout, end="")
        hutch.register_language(hutch.Language("absent", [".abs"], ["absent-program", "{script}"]))
        try:
            hutch.run("", "absent")
        except hutch.BackendUnavailableError as error:
            print("absent-program" in str(error))
    """
    assert own_caller.do(program) == "HELLO\nshout\nTrue\n"
