"""Programs that would show it if a ready module differed from one that they import themselves."""

from warm_programs import NOISY, program, with_noisy

from hutch._guest.warm.ready_modules import NAMES

# Prints what an import changed, without importing anything.
SHOW = """
import sys
def show():
    print(list(sys.modules), list(sys.path_importer_cache))
    for name, module in sys.modules.items():
        if name not in ("sys", "__main__", "_frozen_importlib"):
            tables = {key: len(each) for key, each in vars(module).items() if type(each) is dict}
            tables.pop("environ", None)
            print(name, sorted(vars(module)), tables)
"""


def with_show(source, **extras):
    return program(SHOW + source, **extras)


def mine(*names):
    return {f"{name}.py": "print('mine:', __name__)" for name in names}


ALL = ", ".join(NAMES)

STATE = {
    "nothing_imported": with_show("show()"),
    **{f"only_{name}": with_show(f"import {name}\nshow()") for name in NAMES},
    "one_by_one": with_show("".join(f"import {name}\nshow()\n" for name in NAMES)),
    "one_by_one_backwards": with_show("".join(f"import {name}\nshow()\n" for name in NAMES[::-1])),
    "dependencies_first": with_show(
        "import copyreg, enum, _json, weakref\nshow()\nimport re\nshow()"
    ),
    "submodule_first": with_show("import json.decoder, re._parser\nshow()"),
    "submodule_from_package": with_show("from collections import abc\nshow()"),
    "submodule_that_is_not_ready": with_show("import json.tool\nprint(list(sys.modules))"),
    "amid_other_modules": with_show("import dataclasses, fractions\nprint(list(sys.modules))"),
    "through_importlib": with_show("""
import importlib, importlib.util
print(importlib.util.find_spec("json").origin, "json" in sys.modules)
print(importlib.import_module("json"), list(sys.modules))
"""),
    "specs": program(f"""
        import sys, {ALL}
        for name, module in list(sys.modules.items()):
            if spec := getattr(module, "__spec__", None):
                print(name, spec.name, spec.origin, spec.cached, spec.submodule_search_locations)
                print(module.__loader__ is spec.loader, getattr(spec, "_initializing", None))
    """),
    "import_system": program(f"""
        import builtins, os, sys, {ALL}
        for each in *sys.meta_path, *sys.path_hooks:
            print(getattr(each, "__qualname__", type(each)))
        print(builtins.__import__, os.register_at_fork, type(sys.modules))
        print(sorted(set(map(str, map(type, sys.path_importer_cache.values())))))
    """),
    "no_frame_under_an_import": program(
        "import re, helper",
        files={"helper.py": "import traceback\ntraceback.print_stack()\n1 / 0"},
    ),
    # Before Python 3.15 these fail alike.
    "lazy_import": with_show("lazy import random\nshow()\nrandom.seed\nshow()"),
    "lazy_submodule": program("""
        lazy import json.tool as tool
        import json
        print("tool" in vars(json), json.tool.__name__)
    """),
    "lazy_everything": with_show("sys.set_lazy_imports('all')\n__import__('json')\nshow()"),
    "missing_submodule": program("import json.nothing"),
    "missing_name": program("from typing import Nothing"),
    "error_in_a_ready_module": program("import json\njson.loads('{')"),
}

SHADOWING = {
    "own_random": program("import random\nprint(random.__file__)", files=mine("random")),
    "own_package": program("import json", files={"json/__init__.py": "print('mine')"}),
    "own_extension": program("import math", files=mine("math", "itertools")),
    "own_dependency": program("import random", files=mine("bisect")),
    "own_distant_dependency": program("import typing", files=mine("keyword")),
    "own_accelerator": program("import heapq\nprint(type(heapq.heappop))", files=mine("_heapq")),
    "own_optional_dependency": program("import copy", files={"org/__init__.py": "print('mine')"}),
    "own_optional_dependency_last": program(
        "import sys\nsys.path.append('lib')\nimport copy", files=mine("lib/org")
    ),
    "folder_that_is_no_package": program("import re\nprint(re.I)", files={"re/notes.txt": ""}),
    "written_meanwhile": program("""
        import importlib, math
        with open("heapq.py", "w") as file:
            file.write("print('mine')")
        importlib.invalidate_caches()
        import heapq
    """),
    "inserted_folder": program(
        "import sys\nsys.path.insert(0, 'lib')\nimport string", files=mine("lib/string")
    ),
    "folder_amid_the_standard_ones": program(
        "import sys\nsys.path.insert(2, 'lib')\nimport string", files=mine("lib/string")
    ),
    "appended_folder": with_show(
        "sys.path.append('/usr')\nimport string\nshow()", files=mine("lib/string")
    ),
    "current_folder": program(
        "import os, sys\nsys.path[0] = ''\nos.chdir('lib')\nimport bisect", files=mine("lib/bisect")
    ),
    "zip_file": program("""
        import sys, zipfile
        with zipfile.ZipFile("lib.zip", "w") as archive:
            archive.writestr("json.py", "print('mine')")
        sys.path.insert(0, "lib.zip")
        import json
    """),
    "empty_path": program("import sys\nsys.path = []\nimport itertools\nimport heapq"),
    "no_path": program("import sys\nsys.path = None\nimport heapq"),
    "replaced_finder": program("""
        import sys
        sys.path_importer_cache.update(dict.fromkeys(sys.path))
        import heapq
    """),
}

INTERFERENCE = {
    "own_entry": program("import sys\nsys.modules['random'] = 7\nimport random\nprint(random)"),
    "blocked": program("import sys\nsys.modules['random'] = None\nimport random"),
    "blocked_dependency": program("import sys\nsys.modules['enum'] = None\nimport re"),
    "blocked_accelerator": program("""
        import sys
        sys.modules["_heapq"] = None
        import heapq
        print(type(heapq.heappop))
    """),
    "patched_dependency": program("import math\nmath.log = abs\nimport random\nprint(random._log)"),
    "patched_startup_module": program("""
        import os
        os.urandom = bytes
        import random
        print(random.SystemRandom().random())
    """),
    "name_deleted_from_dependency": program("import bisect\ndel bisect.bisect\nimport random"),
    "patched_builtins": program("""
        import builtins
        real = builtins.__build_class__
        builtins.__build_class__ = lambda *args, **kw: print(args[1]) or real(*args, **kw)
        import string
    """),
    "patched_sys": program("import sys\ndel sys.intern\nimport functools"),
    "wrapped_import": program("""
        import builtins
        real = builtins.__import__
        builtins.__import__ = lambda name, *args: print(name) or real(name, *args)
        import random
    """),
    "own_finder": program("""
        import sys
        class Finder:
            def find_spec(name, *_): print(name)
        sys.meta_path.insert(0, Finder)
        import json
    """),
    "own_path_hook": program("""
        import sys
        def hook(path):
            print(path)
            raise ImportError
        sys.path_hooks.insert(0, hook)
        import json
    """),
    "patched_loader": program("""
        Loader = type(__loader__)
        real = Loader.get_code
        Loader.get_code = lambda self, name: print(name) or real(self, name)
        import json
    """),
    "audit_hook": program("""
        import sys
        sys.addaudithook(lambda event, args: event == "import" and print(args[0]))
        import random
    """),
    "profile_function": program("""
        import sys
        sys.setprofile(lambda f, event, _: f.f_code.co_name == "<module>" and print(event))
        import bisect
        sys.setprofile(None)
    """),
    "little_stack": program("""
        import sys
        sys.setrecursionlimit(20)
        try:
            import json
        except RecursionError:
            print("too deep")
    """),
    "imported_again": program("""
        import sys, random as first
        first.mark = 1
        del sys.modules["random"]
        import random
        print(random is first, hasattr(random, "mark"), random.Random is first.Random)
    """),
    "dependency_imported_again": program("""
        import sys, enum
        del sys.modules["enum"]
        import re, enum
        print(isinstance(re.I, enum.Flag))
    """),
    "reloaded": program("""
        import importlib, enum, heapq
        old = heapq.merge
        print(importlib.reload(heapq) is heapq, heapq.merge is old)
        importlib.reload(enum)
        import re
        print(isinstance(re.I, enum.Flag))
    """),
    "from_threads": program("""
        import threading
        found = []
        threads = [threading.Thread(target=lambda: found.append(__import__("json"))) for _ in "abc"]
        for each in threads: each.start()
        for each in threads: each.join()
        print(len(found), len(set(found)))
    """),
}

EFFECTS = {
    "pickled_pattern": program("""
        import copyreg
        print(list(copyreg.dispatch_table))
        import copy, pickle, re
        print(list(copyreg.dispatch_table), pickle.loads(pickle.dumps(re.compile("a"))))
    """),
    "abstract_classes": program("""
        import collections.abc as abc, collections, typing
        print(isinstance(collections.deque(), abc.MutableSequence), isinstance([], typing.Sized))
    """),
    "warnings_filters": program("""
        import random, warnings
        print(warnings.filters)
        warnings.simplefilter("error")
        compile("1 is 1", "", "eval")
    """),
    "forks_are_reseeded": program("""
        import os, random
        random.seed(1)
        if os.fork() == 0:
            print(random.random() == random.Random(1).random())
        else:
            os.wait()
    """),
    "order_of_fork_handlers": program("""
        import os
        os.register_at_fork(after_in_child=lambda: random.seed(1))
        import random
        if os.fork() == 0:
            print(random.random() == random.Random(1).random())
        else:
            os.wait()
    """),
    "imported_after_a_fork": program("""
        import os
        readable, writable = os.pipe()
        child = os.fork()
        import random
        if child:
            print(os.read(readable, 16) == random.randbytes(16))
        else:
            os.write(writable, random.randbytes(16))
    """),
}

ENDINGS = {
    "del_of_globals": with_noisy(f"import {ALL}\nb = Noisy('b'); _a = Noisy('_a'); c = Noisy('c')"),
    "del_in_ready_modules": with_noisy("""
        import heapq, math, random, typing
        a = Noisy("main")
        typing.kept, heapq.kept, math.kept = Noisy("typing"), Noisy("heapq"), Noisy("math")
        random.kept = Noisy("random")
        b = Noisy("last")
    """),
    "del_behind_a_cache": program("""
        import typing
        class A:
            def __del__(self): print("bye", typing.TYPE_CHECKING)
        typing.List[A]
        a = A()
    """),
    "del_behind_a_cache_uses_a_sibling": program(
        """
        import helper, re, typing
        class A:
            def __del__(self): print(helper.name, re.sub("a", "b", "a"))
        typing.List[A]
        a = A()
        """,
        files={"helper.py": "name = 'helper'"},
    ),
    "unflushed_file_behind_a_cache": program("""
        import typing
        class A:
            def method(self): pass
        typing.List[A]
        out = open(1, "w", closefd=False)
        out.write("kept")
    """),
    "coroutine_behind_a_cache": program("""
        import typing
        class A:
            async def method(self): pass
        typing.List[A]
        forgotten = A().method()
    """),
    "del_in_a_module_imported_again": with_noisy("""
        import sys, heapq
        del sys.modules["heapq"], heapq
        a = Noisy("main")
        __import__("heapq").kept = Noisy("heapq")
    """),
    "del_in_sibling": program(
        "import re, helper\nmine = helper.Noisy('main')",
        files={"helper.py": f"import json\n{NOISY}\nkept = Noisy('helper')"},
    ),
    "import_in_del": program("""
        class A:
            def __del__(self):
                try:
                    import heapq
                except ImportError as error:
                    print(error)
        a = A()
    """),
    "import_at_exit": program("import atexit\natexit.register(lambda: print(__import__('re').I))"),
    "unflushed_file": program("import re\nout = open(1, 'w', closefd=False)\nout.write('kept')"),
    "unflushed_detached_buffer": program("""
        import json, sys
        out, sys.stdout = sys.stdout.detach(), None
        out.write(json.dumps("kept").encode())
    """),
    "unflushed_file_in_ready_module": program("""
        import heapq
        heapq.out = open(1, "w", closefd=False)
        heapq.out.write("kept")
    """),
    "generator_in_ready_module": program("""
        import heapq
        def g():
            try:
                yield
            finally:
                print("closed")
        heapq.it, unstarted = g(), g()
        next(heapq.it)
    """),
    "weak_proxy": program("""
        import os, weakref
        target = set()
        watcher = weakref.proxy(target, eval("lambda _: write(1, b'gone')", {"write": os.write}))
    """),
    "weakref_subclass": program("""
        import os, weakref
        class Watcher(weakref.ref): pass
        target = set()
        watcher = Watcher(target, eval("lambda _: write(1, b'gone')", {"write": os.write}))
    """),
}

PROGRAMS = {
    f"ready_{name}": each
    for name, each in (STATE | SHADOWING | INTERFERENCE | EFFECTS | ENDINGS).items()
}
