"""Programs that must behave the same in a warm start as under `python main.py`."""

from dataclasses import dataclass, field
from textwrap import dedent


@dataclass(frozen=True)
class Program:
    source: bytes
    stdin: bytes = b""
    args: tuple[str, ...] = ()
    files: dict[str, str] = field(default_factory=dict)


def program(source, **extras):
    if isinstance(source, str):
        source = dedent(source).lstrip("\n").encode()
    return Program(source, **extras)


def with_noisy(source):
    """A program that can use `Noisy(name)`, an object that says when it is finalised."""
    return program(NOISY + dedent(source))


NOISY = """
class Noisy:
    def __init__(self, name):
        self.name = name
    def __del__(self, write=__import__("os").write):
        write(1, f"del {self.name}\\n".encode())
"""

SOURCE_TEXT = {
    "empty": program(b""),
    "print": program("print(1)"),
    "bom": program(b"\xef\xbb\xbfprint('\xc3\xa9')\n"),
    "crlf": program(b"s = '''a\r\nb'''\r\nprint(repr(s))\r\n1 / 0\r\n"),
    "latin1_coding": program(b"# coding: latin-1\nprint('\xe9')\nraise ValueError('\xe9')\n"),
    "unknown_coding": program(b"# coding: nonsense\nprint(1)\n"),
    "bom_against_coding": program(b"\xef\xbb\xbf# coding: latin-1\nprint(1)\n"),
    "invalid_utf8": program(b"print('\xff')\n"),
    "nul_byte": program(b"print(1)\n\0print(2)\n"),
    "syntax_error": program("print(1)\nx = (1,\n"),
    "indentation_error": program("if True:\nprint(1)\n"),
    "compiler_error": program("print(1)\nreturn 2\n"),
    "syntax_warning": program("x = 1\nprint(x is 1)\n"),
    "no_inherited_future": program("def f(x: int): pass\nprint(f.__annotations__)"),
    "long_source": program("x = 0\n" + "x += 1\n" * 20_000 + "print(x)"),
}

TRACEBACKS = {
    "nested_traceback": program("def f(): return {}['a']\ndef g(): f()\nprint('before')\ng()"),
    "chained_traceback": program("""
        try:
            1 / 0
        except ZeroDivisionError as error:
            raise ValueError("bad") from error
    """),
    "exception_group": program("raise ExceptionGroup('many', [ValueError(1), TypeError(2)])"),
    "name_suggestion": program("value = 1\nprint(valeu)"),
    "generator_exit": program("raise GeneratorExit"),
    "stop_iteration": program("next(iter([]))"),
    "attribute_error": program("None.close"),
    "broken_str": program("class E(Exception):\n def __str__(self): 1 / 0\nraise E"),
    "traceback_limit": program("import sys\nsys.tracebacklimit = 0\n1 / 0"),
    "excepthook": program("""
        import sys, traceback
        def hook(kind, error, trace):
            print(kind, sys.exc_info(), sys.last_value is error, traceback.format_tb(trace))
        sys.excepthook = hook
        1 / 0
    """),
    "failing_excepthook": program("import sys\nsys.excepthook = lambda *_: [][0]\n1 / 0"),
    "exiting_excepthook": program("import sys\nsys.excepthook = lambda *_: sys.exit(9)\n1 / 0"),
    "missing_excepthook": program("import sys\ndel sys.excepthook\n1 / 0"),
    "no_frame_below": program("""
        import inspect, sys, traceback
        print(sys._getframe().f_back, len(inspect.stack()), sys.exc_info())
        traceback.print_stack()
    """),
    "warning_stacklevel": program("import warnings\nwarnings.warn('up', stacklevel=2)"),
    "deprecation_in_main": program("import warnings\nwarnings.warn('old', DeprecationWarning)"),
    "recursion_depth": program("""
        def dive(n):
            try:
                return dive(n + 1)
            except RecursionError:
                return n
        print(dive(0))
    """),
    "recursion_error": program("def f(): f()\nf()"),
    "raised_recursion_limit": program("""
        import sys
        sys.setrecursionlimit(50_000)
        def depth(n): return n and 1 + depth(n - 1)
        print(depth(40_000))
    """),
    "low_recursion_limit": program("import sys\nsys.setrecursionlimit(15)\nprint(1)\nsys.exit(3)"),
    "tracer_left_on": program("""
        import sys
        sys.settrace(lambda frame, event, arg: print(event, frame.f_code.co_name))
        def f(): pass
        f()
    """),
    "profiler_left_on": program("""
        import sys
        sys.setprofile(lambda frame, event, arg: print(event, frame.f_code.co_name))
        abs(1)
    """),
}

EXITS = {
    "exit_none": program("import sys\nsys.exit()"),
    "exit_number": program("print('a')\nexit(3)"),
    "exit_wraps": program("raise SystemExit(257)"),
    "exit_negative": program("raise SystemExit(-2)"),
    "exit_true": program("raise SystemExit(True)"),
    "exit_text": program("print('out')\nraise SystemExit('fatal')"),
    "exit_tuple": program("raise SystemExit(1, 2)"),
    "exit_subclass": program("class Done(SystemExit):\n code = 7\nraise Done"),
    "exit_huge": program("import sys\nsys.exit(2**40 + 3)"),
    "exit_is_caught": program("""
        import sys, traceback
        try:
            sys.exit(3)
        except SystemExit as request:
            traceback.print_exc()
            request.code += 1
            print(request.code, request.args, request.__context__)
            raise
    """),
    "exit_in_thread": program("""
        import sys, threading
        threading.Thread(target=sys.exit, args=(3,)).start()
    """),
    "os_exit_skips_flush": program("import os\nprint('lost')\nos._exit(4)"),
    "closed_stdout": program("import sys\nprint(1)\nsys.stdout.close()"),
    "stdout_none": program("import sys\nprint(1)\nsys.stdout = None"),
    "failed_flush": program("import os\nprint('lost')\nos.close(1)"),
    "stdout_without_flush": program("""
        import sys
        class Sink:
            def write(self, text): pass
            def __repr__(self): return "sink"
        sys.stdout = Sink()
    """),
    "flushes_are_counted": program("""
        import os, sys
        class Sink:
            def write(self, text): pass
            def flush(self, write=os.write): write(1, b"flush\\n")
        sys.stdout = Sink()
    """),
    "captured_stdout": program("import io, sys\nprint(1)\nsys.stdout = io.StringIO()\nprint(2)"),
    "rewrapped_stdout": program("""
        import io, sys
        sys.stdout = io.TextIOWrapper(sys.stdout.detach(), encoding="utf-16")
        print("wide")
    """),
    "c_stdio_buffer": program("import ctypes\nctypes.CDLL(None).printf(b'from C\\n')\nprint(1)"),
    "atexit_order": program("""
        import atexit, sys
        atexit.register(print, "first")
        atexit.register(lambda: print(sys._getframe().f_back, "__file__" in globals()))
        print(atexit._ncallbacks())
    """),
    "atexit_after_error": program("""
        import atexit, sys
        atexit.register(lambda: print(repr(sys.last_value)))
        1 / 0
    """),
    "atexit_imports": program("""
        import atexit, os
        atexit.register(lambda: print(__import__("os") is os, __import__("json").dumps([1])))
    """),
    "patched_builtins": program("""
        import builtins, os
        print("patched")
        os._exit = os.kill = builtins.exit = builtins.open = None
        builtins.getattr = builtins.isinstance = builtins.vars = builtins.type = None
        raise SystemExit(6)
    """),
}

FINALISERS = {
    "del_of_globals": with_noisy("b = Noisy('b'); _a = Noisy('_a'); c = Noisy('c')"),
    "del_after_exit": with_noisy("b = Noisy('b'); _a = Noisy('_a'); raise SystemExit(5)"),
    "del_of_failed_frame": with_noisy("def f():\n x = Noisy('local'); 1 / 0\ng = Noisy('g')\nf()"),
    "del_of_exiting_frame": with_noisy("""
        import atexit, os
        atexit.register(os.write, 1, b"atexit\\n")
        def f():
            x = Noisy("local")
            raise SystemExit
        f()
    """),
    "del_of_cycle": with_noisy("a = Noisy('cycle'); a.me = a; del a"),
    "del_in_builtins": with_noisy("import builtins\nbuiltins.kept = Noisy('builtins')"),
    "del_in_startup_module": with_noisy("import os\nos.kept = Noisy('os')"),
    "del_in_sys": with_noisy("import sys\nsys.kept = Noisy('sys')"),
    "del_prints": program("class A:\n def __del__(self): print('bye')\na = A()"),
    "del_made_at_exit": with_noisy("""
        import atexit
        atexit.register(lambda: globals().update(late=Noisy("late")))
    """),
    "unflushed_file": program("out = open(1, 'w', closefd=False)\nout.write('kept')"),
    "unflushed_file_behind_hook": program("""
        import sys
        out = open(1, "w", closefd=False)
        out.write("kept")
        sys.excepthook = lambda *_: None
        sys.exit(3)
    """),
    "unflushed_file_in_cycle": program("""
        def f(): pass
        out = open(1, "w", closefd=False)
        out.write("kept")
    """),
    **{
        f"extension_object_in_{holder}": program(f"""
            import builtins, ctypes, os, __main__
            api = ctypes.PyDLL(None)
            api.PyCapsule_New.restype = ctypes.py_object
            print("before", flush=True)
            {holder}.kept = api.PyCapsule_New(1, None, api.abort)  # called when it is freed
            def in_a_cycle(): pass
        """)
        for holder in ("__main__", "builtins", "ctypes")
    },
    "c_exit_handler": program("""
        import ctypes
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"from C")), None)
    """),
    "suspended_generator": program("""
        def g():
            try:
                yield
            finally:
                print("closed")
        it = g()
        next(it)
    """),
    "weakref_finalize": program("import weakref\ns = set()\nweakref.finalize(s, print, 'gone')"),
    "weakref_callback": program("""
        import os, weakref
        target = set()
        watcher = weakref.ref(target, eval("lambda _: write(1, b'gone')", {"write": os.write}))
    """),
    "collector_runs": with_noisy("""
        import gc
        print(gc.isenabled(), gc.get_threshold(), flush=True)
        a = Noisy("cycle"); a.me = a; del a
        junk = [[] for _ in range(100_000)]
        print("after", flush=True)
    """),
}

ENVIRONMENT = {
    "main_attributes": program('''
        """The docstring."""
        print(list(globals()), __name__, __doc__, __file__, __package__, __spec__)
        print(globals().get("__cached__", "none from 3.15"))
        print(type(__loader__), vars(__loader__), __builtins__)
        import __main__
        print(__main__, vars(__main__) is globals())
    '''),
    "module_annotations": program("x: int = 1\nimport __main__\nprint(__main__.__annotations__)"),
    "argv": program("import sys\nprint(sys.argv, sys.orig_argv[1:])", args=("-v", "a b", "", "é")),
    "argparse_usage": program("import argparse\nargparse.ArgumentParser().parse_args(['-x'])"),
    "sys_path": program("import sys\nprint(sys.path, list(sys.path_importer_cache))"),
    "sys_modules": program("import sys\nprint(list(sys.modules))"),
    "sys_names": program("import sys\nprint(sorted(vars(sys)), sys.flags, sys.warnoptions)"),
    "streams": program("""
        import sys
        for s in sys.stdin, sys.stdout, sys.stderr:
            print(s, s.errors, s.line_buffering, s.write_through, s.isatty(), s.seekable())
    """),
    "open_descriptors": program("import os\nprint(sorted(os.listdir('/proc/self/fd')))"),
    "input": program("print(input('? '))\nprint(input())\ninput()", stdin=b"a\nb\n"),
    "binary_stdin": program("print(open(0, 'rb').read())", stdin=bytes(range(256))),
    "large_streams": program("import sys\nprint(sys.stdin.read())", stdin=b"line\n" * 50_000),
    "own_source": program("import inspect\ndef f(): pass\nprint(inspect.getsource(f))"),
}

IMPORTS = {
    "sibling_module": program("import helper\nhelper.f()", files={"helper.py": "def f(): 1 / 0"}),
    "sibling_package": program(
        "import pkg.sub\nprint(pkg.sub.__file__)",
        files={"pkg/__init__.py": "", "pkg/sub.py": "from . import __name__ as n\nprint(n)"},
    ),
    "shadowed_modules": program(
        "import hutch, select, struct, ctypes, types",
        files={
            f"{name}.py": "print('mine', __name__)"
            for name in ("hutch", "select", "struct", "ctypes", "types")
        },
    ),
    "startup_module_is_not_shadowed": program("import os\nprint(os.sep)", files={"os.py": "1/0"}),
    "missing_module": program("import no_such_module"),
    "imports_itself": program("print(__name__)\nimport main"),
    "del_in_sibling": program(
        "import helper\nmine = helper.Noisy('main')",
        files={"helper.py": NOISY + "kept = Noisy('helper')"},
    ),
    "ctypes_again": program("""
        import ctypes
        class Point(ctypes.Structure):
            _fields_ = [("x", ctypes.c_int)]
        twice = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(lambda n: 2 * n)
        print(twice(ctypes.pointer(Point(4)).contents.x), ctypes.get_errno())
        print(ctypes.CDLL(None).strlen(ctypes.create_string_buffer(b"abc")))
    """),
    "cleared_sys_modules": program("import sys\nsys.modules.clear()\nprint(1)\nsys.exit(2)"),
}

CONCURRENCY = {
    "thread_outlives_main": program("""
        import atexit, threading
        atexit.register(print, "atexit")
        def late():
            threading.main_thread().join()
            print("late")
        threading.Thread(target=late).start()
        print(threading.current_thread().name)
        raise SystemExit(3)
    """),
    "daemon_thread": program("""
        import threading
        def spin():
            while True: pass
        threading.Thread(target=spin, daemon=True).start()
        print("done")
    """),
    "thread_exception": program("""
        import threading
        threading.Thread(target=lambda: 1 / 0, name="worker").start()
    """),
    "executor_left_open": program("""
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor(1).submit(print, "work")
    """),
    "asyncio": program("""
        import asyncio
        async def main():
            print(await asyncio.gather(asyncio.sleep(0.01, 1), asyncio.to_thread(abs, -2)))
            raise ValueError
        asyncio.run(main())
    """),
    "fork": program("""
        import os, sys
        if os.fork() == 0:
            print("child")
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """),
    "subprocess": program("""
        import subprocess, sys
        print(subprocess.run([sys.executable, "-c", "print(1); exit(2)"]).returncode)
    """),
    **{
        f"multiprocessing_{method}": program(f"""
            import multiprocessing
            def square(n): return n * n, __name__
            if __name__ == "__main__":
                with multiprocessing.get_context("{method}").Pool(2) as pool:
                    print(pool.map(square, range(3)))
        """)
        for method in ("fork", "spawn", "forkserver")
    },
}

SIGNALS = {
    "signal_handlers": program("""
        import signal
        for name in "SIGINT", "SIGPIPE", "SIGTERM", "SIGCHLD", "SIGXFSZ":
            print(repr(signal.getsignal(getattr(signal, name))))
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1))
    """),
    "keyboard_interrupt": with_noisy("""
        import atexit
        atexit.register(print, "atexit")
        kept = Noisy("kept")
        raise KeyboardInterrupt
    """),
    "keyboard_interrupt_with_nothing_to_finalise": program("raise KeyboardInterrupt"),
    "keyboard_interrupt_subclass": program("class Stop(KeyboardInterrupt): pass\nraise Stop"),
    "sigint": program("import signal\nsignal.raise_signal(signal.SIGINT)"),
    "sigterm": program("import os\nprint('lost')\nos.kill(os.getpid(), 15)"),
    "alarm": program("""
        import signal, sys, time
        signal.signal(signal.SIGALRM, lambda *_: sys.exit("alarm"))
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(5)
    """),
    "broken_pipe": program("import os\nr, w = os.pipe()\nos.close(r)\nos.write(w, b'x')"),
}

LIBRARIES = {
    "unittest": program("""
        import time, unittest
        time.perf_counter = lambda: 0
        class Test(unittest.TestCase):
            def test_passes(self): pass
            def test_fails(self): self.assertEqual(1, 2)
        unittest.main()
    """),
    "doctest": program('''
        def double(n):
            """
            >>> double(2)
            5
            """
            return 2 * n
        import doctest
        print(doctest.testmod())
    '''),
    "pickle": program("""
        import dataclasses, pickle
        @dataclasses.dataclass
        class Point:
            x: int
        print(pickle.dumps(Point(1)), pickle.loads(pickle.dumps(Point(1))))
    """),
    "logging": program("""
        import logging, logging.handlers
        held = logging.handlers.MemoryHandler(9, target=logging.StreamHandler())
        logging.getLogger().addHandler(held)
        logging.warning("flushed at exit", stack_info=True)
    """),
    "seeded_random": program("import random\nrandom.seed(1)\nprint(random.random())"),
}

PROGRAMS = (
    SOURCE_TEXT
    | TRACEBACKS
    | EXITS
    | FINALISERS
    | ENVIRONMENT
    | IMPORTS
    | CONCURRENCY
    | SIGNALS
    | LIBRARIES
)
