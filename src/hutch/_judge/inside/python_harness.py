"""Load a Python solution, then call it or test it. Only a run that finishes leaves a report.

This runs on whichever Python the sandbox has, and imports nothing that start-up has not.
"""

import marshal
import os
import sys
from builtins import eval, exec  # held here, since the solution may replace them

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import TracebackType
    from typing import Any


def watch_unittest(may_skip: bool) -> "Callable[[], str | None]":
    """Its runners count failures rather than raise them. The status is None until one has run."""
    import unittest

    results: list[unittest.TestResult] = []
    original_init = unittest.TestResult.__init__

    def record(result: unittest.TestResult, *args: "Any", **kwargs: "Any") -> None:
        original_init(result, *args, **kwargs)
        results.append(result)

    def get_status() -> "str | None":
        if not results:
            return None
        # A solution can raise SkipTest.
        broken = any(each.errors or (each.skipped and not may_skip) for each in results)
        if broken or not any(each.testsRun for each in results):
            return "raised"
        return "passed" if all(each.wasSuccessful() for each in results) else "failed"

    unittest.TestResult.__init__ = record  # type: ignore[assignment, method-assign]
    return get_status


def watch_threads(test_path: str, thread_errors: "list[BaseException]") -> None:
    """A thread only prints what it raises. Those that were running the test's code are kept."""
    import threading

    original_hook = threading.excepthook

    def record(failure: "Any") -> None:
        if test_path in files_in(failure.exc_traceback):
            thread_errors.append(failure.exc_value)
        original_hook(failure)

    threading.excepthook = record


def files_in(trace: "TracebackType | None") -> "set[str]":
    files = set()
    while trace:
        if trace.tb_frame.f_globals.get("__name__") != "unittest.main":
            files.add(trace.tb_frame.f_code.co_filename)
        trace = trace.tb_next
    return files


def run_harness(request: bytes, encode: "Callable[[object], str]" = str) -> None:
    kind, report_path, source, text, args, kwargs = marshal.loads(request)
    path, test_path = os.path.abspath(__file__), report_path + ".py"

    def write(target: str, content: bytes) -> None:
        with open(target, "wb", 0) as file:
            while content:
                content = content[file.write(content) :]

    def report(status: str, detail: str = "") -> None:
        write(report_path, f"{status}\n{detail}".encode("utf-8", "surrogatepass"))

    write(path, source)  # in this script's place, for tracebacks and `inspect`
    module = sys.modules["main"] = type(sys)("main")
    module.__file__ = path
    names = vars(module)
    stage, get_status = "compile", None
    thread_errors: list[BaseException] = []
    try:
        solution = compile(source, path, "exec")
        if kind == "compile":
            return
        stage = "load"
        step = compile(text, test_path, "exec" if kind == "test" else "eval", optimize=0)
        exec(solution, names)
        stage = kind
        if kind == "test":
            module.__name__ = "__main__"
            sys.modules["__main__"] = module
            get_status = watch_unittest("skip" in text.lower()) if "unittest" in text else None
            if "threading" in text:
                watch_threads(test_path, thread_errors)
            exec(step, names)
            if thread_errors:
                raise thread_errors[0]
            report((get_status and get_status()) or "passed")
            return
        if step.co_names[0] not in names:  # or a built-in of that name would be called instead
            raise NameError(f"the solution does not define {step.co_names[0]}")
        value = eval(step, names)(*args, **kwargs)
        try:
            report("value", encode(value))
        except (TypeError, ValueError) as error:
            report("opaque", str(error))
    except SystemExit as error:
        # `unittest.main()` ends by exiting. That counts unless the solution is in the traceback.
        files = files_in(error.__traceback__ and error.__traceback__.tb_next)
        if get_status and files == {test_path} and (status := get_status()):
            report("failed" if thread_errors else status)
        raise
    except Exception as error:
        if stage == "compile":
            report("syntax")
        elif stage == "test" and isinstance(error, AssertionError):
            report("failed")
        if kind == "test":
            write(test_path, text.encode("utf-8", "surrogatepass"))
        trace = error.__traceback__ and error.__traceback__.tb_next
        sys.__excepthook__(type(error), error.with_traceback(trace), trace)
        sys.exit(1)
    finally:
        sys.modules.pop("main", None)  # a warm run that has imported nothing ends sooner
