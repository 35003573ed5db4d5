"""`judge`: one solution against its cases, each in a sandbox of its own."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Unpack

from hutch._judge import compile_once, harness
from hutch._judge.cases import Case, parse_cases
from hutch._judge.compare import Compare, check_comparison
from hutch._judge.grading import Expectation, expectation_for, grade
from hutch._judge.harness import HarnessReport
from hutch._judge.retention import Retention
from hutch._judge.verdicts import CaseResult, Judgement, Verdict
from hutch._model.errors import PolicyError, SandboxClosedError
from hutch._model.policy import limits_of
from hutch._model.result import Result, Status
from hutch._runtime.sync_bridge import await_for, wait_for
from hutch._sandbox.exec.options import Cancel, CommandJob, check_room, parse_job
from hutch._sandbox.exec.plan import make_plan
from hutch._sandbox.exec.programs import Runnable, program_from_text
from hutch._sandbox.options import Content, SetupOptions, StrPath, check_type, parse_setup
from hutch._sandbox.provision import new_core
from hutch._sandbox.run import execute, run_command

Cases = Iterable[Case | Mapping[str, Any]]

JUDGE_OPTIONS = ("compare", "tolerance", "fail_fast")

_OWN = (*JUDGE_OPTIONS, "language", "args", "cancel")
_SYNTAX_ERROR = re.compile(rb"^(Syntax|Indentation|Tab)Error", re.MULTILINE)


class JudgeOptions(SetupOptions, total=False):
    """The keywords of `judge`. None means "not given"."""

    compare: Compare | None
    tolerance: float | None
    fail_fast: bool | None
    args: Iterable[StrPath] | None
    cancel: Cancel | None


def judge(
    code: Content, cases: Cases, language: str | None = None, **options: Unpack[JudgeOptions]
) -> Judgement:
    """Try a solution on each case, in a fresh sandbox each time. The limits hold for each case.

    Besides the options of `run` that describe a sandbox, it takes:

    Args:
        cases: Each a `Case`, or a mapping of its fields.
        compare: "tokens", the default, ignores how output is spaced; "exact" does not. A function
            gets the answer and the expected one, outside the sandbox, and says if it is right.
        tolerance: How far a number may be from the expected one, absolutely or relatively.
        fail_fast: Stop at the first case that does not pass.

    Raises:
        PolicyError: A bad argument or case. Nothing has run.
        BackendUnavailableError, BackendError: hutch itself could not do the job.
    """
    return wait_for(JudgeRun(code, cases, {**options, "language": language}).run())


async def ajudge(
    code: Content, cases: Cases, language: str | None = None, **options: Unpack[JudgeOptions]
) -> Judgement:
    """`judge`, to be awaited. Cancelling the task stops the code."""
    return await await_for(JudgeRun(code, cases, {**options, "language": language}).run())


class JudgeRun:
    """One call of `judge`. Checks its arguments on any thread; `run` runs on hutch's loop."""

    def __init__(self, code: Content, cases: Cases, options: Mapping[str, Any]) -> None:
        get = options.get
        self._program = program_from_text(code, get("language") or "python", get("args"))
        shared = {name: value for name, value in options.items() if name not in _OWN}
        language = self._program.language.name
        self._setup = parse_setup(shared, _OWN, single_use=True, language=language)
        spec = self._setup.spec
        if self._setup.shares_files:
            raise PolicyError(
                "with workspace=, project= or write=, one case could affect the next; "
                "use files= or read="
            )
        self._fail_fast = check_type(get("fail_fast"), bool, "fail_fast", "True or False")
        self._cancel = parse_job(self._program, spec.policy, {"cancel": get("cancel")}).cancel
        check_room(self._setup, self._program)
        self._max_output = limits_of(spec.policy).max_output
        self._expectations = list(self._parse_expectations(cases, get("compare"), get("tolerance")))
        self._built: compile_once.Build | None = None

    def _parse_expectations(
        self, cases: Cases, compare: Any, tolerance: Any
    ) -> Iterator[Expectation]:
        check_comparison(compare, tolerance)
        for number, case in enumerate(parse_cases(cases), 1):
            try:
                harness.check_case(self._program, case)
                yield expectation_for(case, compare, tolerance, self._max_output)
            except PolicyError as error:
                raise PolicyError(f"case {number}: {error}") from None

    async def run(self) -> Judgement:
        results: list[CaseResult] = []
        retention = Retention(self._max_output)
        compile_failure = await self._compile()
        for expectation in self._expectations:
            last = compile_failure or await self._judge_case(expectation)
            results.append(retention.keep(last))
            if last.verdict == Verdict.CANCELLED or (self._fail_fast and not last.passed):
                break
            if last.verdict == Verdict.COMPILE_ERROR and len(results) == 1:
                compile_failure = last
        return Judgement(tuple(results), len(self._expectations))

    async def _compile(self) -> CaseResult | None:
        if not self._program.language.compile:
            return None
        core = new_core(self._setup)
        try:
            self._built = await compile_once.build(core, self._program, self._cancel)
        finally:
            core.expire("closed")
        result, items = self._built
        if items:
            return None
        if result.status in (Status.CANCELLED, Status.SANDBOX_LOST):
            return CaseResult(Verdict(result.status), result)
        message = "the compiled program is larger than max_file" if result.ok else None
        return CaseResult(Verdict.COMPILE_ERROR, result, message)

    async def _judge_case(self, expectation: Expectation) -> CaseResult:
        if expectation.case._kind != "stdin":
            return await grade(expectation, *await self._run_harness(expectation.case))
        result, report = await self._run_program(expectation.case)
        if result.status == Status.ERROR and await self._has_bad_syntax(result):
            report = HarnessReport("syntax")
        return await grade(expectation, result, report)

    async def _has_bad_syntax(self, result: Result) -> bool:
        """The message is only a hint: code that runs can raise or print the same."""
        if not harness.has_harness(self._program) or not _SYNTAX_ERROR.search(result.stderr_bytes):
            return False
        _, report = await self._run_harness(None)
        return report.status == "syntax"

    def _job_for(self, what: Runnable, case: Case | None) -> CommandJob:
        options = {"stdin": case and case.stdin, "cancel": self._cancel}
        return parse_job(what, self._setup.spec.policy, options)

    async def _run_program(self, case: Case) -> tuple[Result, HarnessReport]:
        core = new_core(self._setup)
        try:
            async with core.use(writes=False) as connection:
                what: Runnable = self._program
                if self._built:
                    what = await compile_once.install(core, connection, self._program, self._built)
                job = self._job_for(what, case)
                plan = await make_plan(core, connection, job)
                execution, result = await run_command(core, connection, job, plan.run)
        finally:
            core.expire("closed")
        # `result.truncated` would also count stderr, which is no part of the answer.
        return result, HarnessReport("large" if execution.output["stdout"].truncated else "")

    async def _run_harness(self, case: Case | None) -> tuple[Result, HarnessReport]:
        name, core = os.urandom(8).hex(), new_core(self._setup)
        try:
            async with core.use(writes=False) as connection:
                script = harness.wrap(self._program, case, f"{connection.tmpdir}/{name}")
                check_room(self._setup, script)  # it holds the arguments or the test too
                result = await execute(core, self._job_for(script, case))
                if result.status not in (Status.OK, Status.ERROR):
                    return result, HarnessReport()
                try:
                    return result, await harness.read_report(connection, name, self._max_output)
                except SandboxClosedError:
                    return dataclasses.replace(result, status=Status.SANDBOX_LOST), HarnessReport()
        finally:
            core.expire("closed")
