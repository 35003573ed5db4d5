"""Imports modules and then runs a script, for an interpreter that is not trusted to be a template.

python -c THIS MODULE,... SCRIPT ARGS...
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


def import_quietly(names: "list[str]") -> None:
    streams = {fd: os.dup(fd) for fd in (0, 1, 2)}
    nowhere = os.open(os.devnull, os.O_RDWR)
    try:
        for fd in streams:
            os.dup2(nowhere, fd)
        for name in names:
            __import__(name)
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os.close(nowhere)
        for fd, kept in streams.items():
            os.dup2(kept, fd)
            os.close(kept)


def new_main(path: str) -> "ModuleType":
    from importlib.machinery import SourceFileLoader  # once the code's files cannot shadow it

    main = type(sys)("__main__")
    main.__loader__ = SourceFileLoader("__main__", path)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    vars(main).update(__builtins__=__builtins__, __file__=path)
    if sys.version_info < (3, 15):
        vars(main)["__cached__"] = None
    return main


def prepare() -> "tuple[bytes, str, dict[str, object]]":
    modules, sys.argv[:] = sys.argv[1].split(","), sys.argv[2:]
    sys.orig_argv = [sys.executable, *sys.argv]
    path = os.path.abspath(sys.argv[0])
    with open(path, "rb") as file:
        source = file.read()
    # Where the code's own files could shadow the modules. The empty entry is from `-c`.
    asked = os.environ.get("PYTHONPATH")
    own = {"", *map(os.path.abspath, asked.split(":") if asked else ())}
    first = [entry for entry in sys.path if entry in own]
    sys.path[:] = [entry for entry in sys.path if entry not in own]
    # As the script's own module, for `multiprocessing` to record.
    main = sys.modules["__main__"] = new_main(path)
    import_quietly(modules)
    sys.path[:0] = [entry or os.path.dirname(os.path.realpath(path)) for entry in first]
    return source, path, vars(main)


source, path, namespace = prepare()
try:
    exec(compile(source, path, "exec"), namespace)
except BaseException as error:
    # This frame is none of the code's.
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
    raise
finally:
    del source, namespace
