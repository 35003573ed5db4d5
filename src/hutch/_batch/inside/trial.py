"""Load a Python solution, then call it or test it. Only a trial that ends leaves a report.

This runs on whichever Python the sandbox has, and imports nothing that start-up has not.
"""

import marshal
import os
import sys
from builtins import eval, exec  # held here, since the solution may replace them


def trial(order: bytes, encode: "type[str]" = str) -> None:
    kind, report_path, source, text, args, kwargs = marshal.loads(order)
    path, test_path = os.path.abspath(__file__), report_path + ".py"

    def write(target: str, content: bytes) -> None:
        with open(target, "wb", 0) as file:
            while content:
                content = content[file.write(content) :]

    def report(word: str, detail: str = "") -> None:
        write(report_path, f"{word}\n{detail}".encode("utf-8", "surrogatepass"))

    write(path, source)  # in this script's place, for tracebacks and `inspect`
    module = sys.modules["main"] = type(sys)("main")
    module.__file__ = path
    names = vars(module)
    stage = "compile"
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
            exec(step, names)
            report("passed")
            return
        if step.co_names[0] not in names:  # or a built-in of that name would answer for it
            raise NameError(f"the solution does not define {step.co_names[0]}")
        value = eval(step, names)(*args, **kwargs)
        try:
            report("value", encode(value))
        except (TypeError, ValueError) as error:
            report("opaque", str(error))
    except SystemExit as error:
        # `unittest.main()` ends by exiting. Only the test's own call of it counts.
        trace, frames = error.__traceback__, []
        while trace:
            frames.append(trace.tb_frame)
            trace = trace.tb_next
        if [each.f_globals.get("__name__") for each in frames[2:]] == ["unittest.main"] * 2:
            result = getattr(frames[3].f_locals["self"], "result", None)
            if stage == "test" and result and result.testsRun:
                report("raised" if result.errors else "failed" if error.code else "passed")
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
