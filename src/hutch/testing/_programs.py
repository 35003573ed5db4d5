"""Checks that ordinary programs and the other languages work."""

from hutch.testing._expect import contains, ended, expect, same
from hutch.testing._framework import Subject, check


@check
def the_code_has_a_home_a_locale_and_python_on_its_path(subject: Subject) -> None:
    subject.needs_processes()
    code = """
import getpass, locale, os, pathlib, subprocess, tempfile
home = pathlib.Path.home()
(home / ".config").mkdir()
getpass.getuser(), tempfile.mkdtemp(), os.listdir("/proc/self/fd"), os.openpty()
print(home.is_relative_to(os.getcwd()), locale.getpreferredencoding().upper(), flush=True)
for python in ("python", "python3"):
    subprocess.run([python, "-c", "print('é')"], check=True, stdin=subprocess.DEVNULL)
"""
    ended(subject.run(code), "ok", "False UTF-8\né\né\n")


@check
def multiprocessing_works(subject: Subject) -> None:
    subject.needs_processes()
    code = """
import multiprocessing
if __name__ == "__main__":
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(pool.map(abs, [-1, -2]))
"""
    ended(subject.run(code, timeout=100), "ok", "[1, 2]\n" * 3)


@check
def asyncio_works_with_the_network_off(subject: Subject) -> None:
    subject.needs_processes()
    code = """
import asyncio
async def main():
    child = await asyncio.create_subprocess_exec("true")
    print(await asyncio.to_thread(abs, -1), await child.wait())
asyncio.run(main())
"""
    ended(subject.run(code), "ok", "1 0\n")


@check
def the_code_can_serve_itself_on_localhost(subject: Subject) -> None:
    subject.needs_processes()
    subject.needs_container()
    code = """
import socket
server = socket.create_server(("localhost", 0))
socket.create_connection(("localhost", server.getsockname()[1])).sendall(b"hi")
print(server.accept()[0].recv(2))
"""
    ended(subject.run(code), "ok", "b'hi'\n")


@check
def sqlite_works(subject: Subject) -> None:
    subject.needs_processes()  # for file locks and shared memory
    code = """
import sqlite3
writer, reader = sqlite3.connect("a.db"), sqlite3.connect("a.db")
writer.executescript("pragma journal_mode=wal; create table t(x); insert into t values (42)")
print(reader.execute("select x from t").fetchall())
"""
    ended(subject.run(code), "ok", "[(42,)]\n")


@check
def git_works(subject: Subject) -> None:
    subject.needs_program("git")
    script = """set -e
git config --global user.name Tester
git config --global user.email tester@example.org
git init -q && git add . && git commit -qm first
git clone -q . ~/copy && git -C ~/copy log --format=%s --name-only
"""
    ended(subject.sandbox(files={"a": "text"}).exec(script), "ok", "first\n\na\n")


@check
def bash_runs(subject: Subject) -> None:
    subject.needs_language("bash")
    code = 'read -r line; cat <(echo "$1 $line") >/dev/stdout; echo err >/dev/stderr; exit 4'
    result = subject.run(code, "bash", args=["a b"], stdin="c\n")
    ended(result, "error", "a b c\n")
    same((result.stderr, result.exit_code), ("err\n", 4))


@check
def node_runs_within_the_default_memory(subject: Subject) -> None:
    subject.needs_language("node")
    code = """
const input = require("fs").readFileSync(0, "utf8");
const child = require("child_process").execSync("echo child").toString().trim();
console.log(require("./helper"), process.argv[2], input, child, require.main === module);
"""
    files = {"helper.js": "module.exports = 42"}
    result = subject.run(code, "node", files=files, args=["-a"], stdin="in", memory="256m")
    ended(result, "ok", "42 -a in child true\n")
    box = subject.sandbox(files=files)
    ended(box.run(code, "js", args=["-a"], stdin="in"), "ok", "42 -a in child true\n")
    ended(box.run("\ufeffconsole.log(1)\r\n", "node"), "ok", "1\n")
    ended(box.run("throw new Error('no')", "node"), "error")


@check
def c_runs_and_a_compile_error_is_a_result(subject: Subject) -> None:
    subject.needs_language("c")
    code = """
#include <stdio.h>
#include "answer.h"
#warning this is not the program's output
int main(int count, char **args) { printf("%d %s %c", ANSWER, args[1], getchar()); return 5; }
"""
    result = subject.run(code, "c", files={"answer.h": "#define ANSWER 42"}, args=["a"], stdin="b")
    ended(result, "error", "42 a b")
    same((result.exit_code, result.stderr), (5, ""))
    result = subject.run("int main() { return missing_name; }", "c")
    ended(result, "error", "")
    contains(result.stderr, "missing_name")


@check
def cpp_is_compiled_outside_the_codes_limits(subject: Subject) -> None:
    subject.needs_language("cpp")
    code = """
#include <iostream>
#include <regex>
int main() { std::cout << std::regex_match("42", std::regex("[0-9]+")); }
"""  # which takes seconds and hundreds of megabytes to compile
    limits = {"timeout": 1 + subject.startup_time, "cpu_time": subject.startup_time / 2}
    result = subject.run(code, "cpp", memory="32m", processes=2, **limits)
    ended(result, "ok", "1")
    expect((result.usage.peak_memory or 0) < 2**25, f"the compiler counts in {result.usage}")
    result = subject.run("int main() { return missing_name; }", "cpp")
    ended(result, "error", "")
    contains(result.stderr, "missing_name")
