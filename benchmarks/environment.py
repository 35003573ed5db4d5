"""The virtual environment that every contender uses.

It has no .pth file: those slow each new interpreter down, which would flatter hutch's ratios.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
FOLDER = CHECKOUT / "benchmarks" / ".venv"
PYTHON = FOLDER / "bin" / "python"

PACKAGES = ("pandas", "aiodocker", "wasmtime", "ray")
EXTRAS = "docker,wasm,secrets,server,ray"
PEERS = ("sandlock", "ipykernel", "llm-sandbox[docker]")


def enter(script):
    """Bring the environment up to date and start `script` again in it, unless it is there now."""
    if Path(sys.prefix).resolve() == FOLDER and os.environ.get("HUTCH_BENCHMARK_READY"):
        return
    for name in [name for name in os.environ if name.startswith("PYTHON")]:
        del os.environ[name]
    _when_changed("packages", repr((sys.version, sys.base_prefix, PACKAGES, PEERS)), _create)
    _when_changed("hutch", _source_digest(), _install_hutch)
    if found := sorted(FOLDER.rglob("*.pth")):
        sys.exit(f"{found[0]} would slow every new interpreter; remove it")
    os.environ["HUTCH_BENCHMARK_READY"] = "1"
    os.execv(PYTHON, [PYTHON, script, *sys.argv[1:]])


def _when_changed(part, state, build):
    stamp = FOLDER / f"{part}.stamp"
    if not stamp.exists() or stamp.read_text() != state:
        print(f"Installing {part} in {FOLDER}", file=sys.stderr)
        stamp.unlink(missing_ok=True)
        build()
        stamp.write_text(state)


def _create():
    venv.create(FOLDER, clear=True, symlinks=True, with_pip=True)
    _pip("uninstall", "--yes", "setuptools")  # which brings a .pth file
    _pip("install", *PACKAGES)
    for peer in PEERS:
        _pip("install", peer, required=False)  # its rows will say that it is missing


def _install_hutch():
    # pip always reinstalls from a folder, and compiles what it installs.
    _pip("install", f"{CHECKOUT}[{EXTRAS}]")


def _pip(*words, required=True):
    command = [PYTHON, "-m", "pip", "--quiet", "--disable-pip-version-check", *words]
    if subprocess.run(command, stdout=sys.stderr).returncode and required:
        sys.exit(f"pip {' '.join(words)} failed; its reason is above")


def _source_digest():
    digest = hashlib.sha256()
    for path in [CHECKOUT / "pyproject.toml", *sorted((CHECKOUT / "src").rglob("*"))]:
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(bytes(path) + b"\0" + path.read_bytes())
    return digest.hexdigest()
