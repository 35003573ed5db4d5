"""A second sandbox with the same `packages`, beside one that has none.

The packages are made here, and installed from an index on loopback.
"""

import os
import sys
from functools import partial
from pathlib import Path

from harness import Benchmark, Missing, Target, timed

import hutch

sys.path.append(str(Path(__file__).parent.parent / "tests/sandbox/packages"))
import support_index

_IMAGE = os.environ.get("HUTCH_BENCHMARK_IMAGE", "hutch-test/python")
_FILES = 2000  # about as many as pandas has
_CODE = {
    "python": ("print('1.0')", "import bulky; print(bulky.version)"),
    "node": ("console.log('1.0')", "console.log(require('bulky').version)"),
}


def benchmarks(quick):
    def beside(name, title, work, backend, language="python", calls=20, gap=0.05):
        contender = partial(sandboxes, work, backend, language)
        return Benchmark(
            f"layers-{name}",
            title,
            {"no packages": partial(contender, False), "hutch": partial(contender, True)},
            [Target(2, "no packages")],
            rounds=2 if quick else 5,
            calls=1 if quick else calls,
            gap=gap,
            warm_ups=1 if quick else 3,
            note="The one with packages also imports one of them.",
        )

    few = [beside("native", "a new sandbox with cached packages", lasting, "native")]
    if quick:
        return few
    return [
        *few,
        beside("run", "`run` with cached packages", once, "native"),
        beside("node", "`run` of Node with cached packages", once, "native", "node", 4),
        beside("landlock", "the same sandbox on landlock", lasting, "landlock", calls=10),
        beside("bubblewrap", "the same on bubblewrap", lasting, "bubblewrap", calls=4),
        beside("docker", "the same on docker", lasting, "docker", calls=1, gap=0.3),
    ]


def once(code, language, options):
    return hutch.run(code, language, **options).stdout


def lasting(code, language, options):
    with hutch.Sandbox(**options) as box:
        return box.run(code, language).stdout


def sandboxes(work, backend, language, with_packages):
    options = {
        "backend": hutch.Docker(pull="never", image=_IMAGE) if backend == "docker" else backend
    }
    with support_index.serving() as index:
        if with_packages:
            options["packages"] = ["bulky"]
            index.add_wheel("bulky", files={f"bulky/{n}.txt": f"{n}" for n in range(_FILES)})
            index.add_npm("bulky", {"index.js": "exports.version = '1.0';"})
            for name in filter(support_index.is_setting, list(os.environ)):
                del os.environ[name]  # each contender has a process of its own
            os.environ |= {"HOME": os.getcwd(), "NPM_CONFIG_REGISTRY": f"{index.url}/npm"}
            for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"):
                os.environ[name] = f"{index.url}/simple"
        run = partial(work, _CODE[language][with_packages], language, options)
        try:
            run()
        except hutch.BackendUnavailableError as error:
            raise Missing(str(error).splitlines()[-1].strip()) from None
        yield partial(timed, run, "1.0\n")
