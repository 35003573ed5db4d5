"""A script that writes the guest's runtime to standard output, as a tar archive.

The interpreter that runs it is the one that is packed: its program, its loader, and just the
modules and libraries that importing the guest loads. Its argument is the folder that holds `hutch`.
"""

import sys

# A file, since `-c` makes newer interpreters import modules of their own.
_GUEST = b"from hutch._guest.entry.container import main\nmain()\n"
# An image may have `python3` alone.
_PYTHON_SHIM = b'#!/bin/sh\nexec python3 "$@"\n'


def loaded_libraries() -> list[str]:
    """Their paths as the loader requested them, which /proc does not keep."""
    import ctypes

    names = []

    def record(described: "ctypes._Pointer[ctypes.c_char_p]", size: int, _: object) -> int:
        names.append((described[1] or b"").decode())
        return 0

    pointer = ctypes.POINTER(ctypes.c_char_p)
    callback = ctypes.CFUNCTYPE(ctypes.c_int, pointer, ctypes.c_size_t, ctypes.c_void_p)(record)
    ctypes.CDLL(None).dl_iterate_phdr(callback, None)
    return [name for name in names if name.startswith("/")]


def main(package_parent: str) -> None:
    sys.path.append(package_parent)
    for name in ("hutch._guest.entry.container", "encodings.ascii", "encodings.latin_1"):
        __import__(name)
    files = {name: getattr(module, "__file__", None) for name, module in sys.modules.items()}
    libraries = loaded_libraries()

    # Only now, so that none of these is packed.
    import io
    import marshal
    import os
    import tarfile
    from importlib.util import MAGIC_NUMBER
    from pathlib import Path

    home = f"{sys.platlibdir}/python{sys.version_info.major}.{sys.version_info.minor}"
    content = {"guest.py": _GUEST, "stand-ins/python": _PYTHON_SHIM}
    content[f"{home}/lib-dynload/.keep"] = b""  # the interpreter finds its home by this folder
    for name, path in files.items():
        if path is None or name in ("__main__", "os.path") or name.startswith("_frozen"):
            continue
        if path.endswith(".so"):
            content[f"{home}/lib-dynload/{os.path.basename(path)}"] = Path(path).read_bytes()
            continue
        place = name.replace(".", "/") + ("/__init__" if "__init__." in path else "")
        code = marshal.dumps(compile(Path(path).read_bytes(), f"{place}.py", "exec"))
        content[f"{home}/{place}.pyc"] = MAGIC_NUMBER + bytes(12) + code
    program = os.path.realpath(sys.executable)
    libraries = [path for path in libraries if path not in (*files.values(), sys.executable)]
    (loader,) = (path for path in libraries if os.path.basename(path).startswith("ld-"))
    for path in set(libraries) - {loader}:  # the program may name one as $ORIGIN/../lib/NAME
        content[f"lib/{os.path.basename(path)}"] = Path(path).read_bytes()
    content["bin/python"] = Path(program).read_bytes()
    content["loader"] = Path(loader).read_bytes()  # last: nothing can start before all is there
    content["complete"] = b""

    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        for folder in sorted({parent for path in content for parent in Path(path).parents[:-1]}):
            member = tarfile.TarInfo(str(folder))
            member.type, member.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(member)
        for path, data in content.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(data), 0o755
            archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    main(sys.argv[1])
