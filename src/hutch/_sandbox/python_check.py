"""Trying the interpreter that `python=` names, so that its failure cannot pass for the code's."""

from hutch._backends.interface import Connection
from hutch._model.errors import PolicyError
from hutch._model.operations import Allowance, Output, Spec
from hutch._model.spelling import quote
from hutch._sandbox import programs

_ANSWER = b"Python 3"
_QUESTION = "import sys; print('Python', sys.version_info[0])"
_LONGEST_WAIT = 30
_KEPT_OUTPUT = 4096
_AMPLE = Allowance(memory=2**40, processes=2**16)  # where the policy sets no limit

_tried: set[tuple[object, ...]] = set()


async def check_python(backend: str, spec: Spec, connection: Connection) -> None:
    """Once in each process. It runs in the sandbox, under its limits, but is counted apart."""
    key = (backend, spec.python, spec.preload)
    if key in _tried:
        return
    limits = spec.policy._limits
    base = programs.base_command(spec.policy, connection.workdir, None)._replace(
        timeout=min(limits.timeout or _LONGEST_WAIT, _LONGEST_WAIT),
        allowance=Allowance(limits.memory or _AMPLE.memory, limits.processes or _AMPLE.processes),
    )
    program = programs.program_from_text(_QUESTION, "python", None)
    steps = programs.steps_for_program(base, program, connection.tmpdir, in_workspace=False)
    process = await connection.start(steps.run)
    said = {"stdout": b"", "stderr": b""}
    while isinstance(item := await process.read(), Output):
        said[item.stream] = (said[item.stream] + item.data)[-_KEPT_OUTPUT:]
    # A limit that stops the trial stops the run too, whose result then says so.
    if _ANSWER not in said["stdout"] and not item.evidence:
        raise _failure(spec, said["stderr"].decode(errors="replace").strip())
    _tried.add(key)


def _failure(spec: Spec, stderr: str) -> PolicyError:
    last_line = quote(stderr.rpartition("\n")[2])
    if "import_quietly" in stderr:
        return PolicyError(
            f"preload failed with {last_line}; check the name, and install it for {spec.python}"
        )
    return PolicyError(
        f"python={quote(spec.python)} did not run as Python 3 in a sandbox"
        f"{f' ({last_line})' if stderr else ''}; name the interpreter itself, not a script that "
        "starts it, and show any other files that it needs with read="
    )
