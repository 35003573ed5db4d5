"""TypeScript, on a real Deno."""

import pytest

import hutch

pytestmark = [pytest.mark.usefixtures("native"), pytest.mark.needs("deno")]

HELPER = "export const two: number = 2;"
IMPORTING = "import { two } from './helper.ts'; console.log(two, import.meta.main);"


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_a_program_has_its_files_arguments_and_input(backend, request):
    request.getfixturevalue(backend)
    code = f"{IMPORTING} console.log(...Deno.args, await new Response(Deno.stdin.readable).text());"
    given = {"files": {"helper.ts": HELPER}, "args": ["a", "--b"], "stdin": "c"}
    result = hutch.run(code, language="typescript", backend=backend, **given)
    assert (result.status, result.stdout, result.stderr) == ("ok", "2 true\na --b c\n", "")


def test_an_error_is_a_result():
    result = hutch.run("throw new Error('no')", language="ts", env={"NO_COLOR": "1"})
    assert result.status == "error"
    assert result.stderr.startswith("error: Uncaught (in promise) Error: no\n")


@pytest.mark.parametrize("folder", [".", 'a b#%41?"é{script}'])
def test_a_sandboxs_script_imports_from_the_working_directory(folder):
    files = {f"{folder}/helper.ts": HELPER, f"{folder}/main.ts": "throw new Error('not this one')"}
    with hutch.Sandbox(files=files) as box:
        result = box.run(IMPORTING, language="ts", cwd=folder)
        assert (result.stdout, result.stderr) == ("2 true\n", "")


def test_the_judge_compares_what_it_prints():
    cases = [hutch.Case(stdin="", expected=expected) for expected in "34"]
    assert hutch.judge("console.log(3 as number)", cases[:1], language="ts").verdict == "accepted"
    assert hutch.judge("console.log(3 as number)", cases, language="ts").verdict == "wrong_answer"
