"""The findings as text for an 80-column terminal."""

import re
import textwrap
from collections.abc import Iterator

from hutch._doctor.findings import BackendFindings, Findings, State
from hutch._doctor.probes import PROBES
from hutch._model.error_text import printable

_WIDTH = 79
_LABELS = {probe.name: probe.label for probe in PROBES}
_LABEL_WIDTH = max(map(len, _LABELS.values()))
_CELL_WIDTH = max(map(len, State))
_WORDS = {state: state.upper() if state == State.FAILED else str(state) for state in State}
_COLOURS = {"held": "32", "missing": "33", "FAILED": "1;31", "error": "35", "busy": "35"}
_NO_BREAK = "\0"  # stands for a space within a command, which is pasted whole


def render(findings: Findings, *, colour: bool, preferred: str | None) -> str:
    """`preferred` is the value of HUTCH_BACKEND."""
    probed = [column for column in findings.backends if column.protections]
    blocks = [list(_table(group, colour)) for group in _groups_that_fit(probed)]
    blocks += [list(_notes(column, probed)) for column in probed]
    blocks += [list(_unprobed_lines(group)) for group in _group_unprobed(findings.backends)]
    blocks.append(list(_summary(findings, preferred)))
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _width(column: BackendFindings) -> int:
    return max(len(printable(column.name)), _CELL_WIDTH)


def _groups_that_fit(columns: list[BackendFindings]) -> list[list[BackendFindings]]:
    groups: list[list[BackendFindings]] = []
    for column in columns:
        if not groups or _LABEL_WIDTH + sum(1 + _width(c) for c in (*groups[-1], column)) > _WIDTH:
            groups.append([])
        groups[-1].append(column)
    return groups


def _table(columns: list[BackendFindings], colour: bool) -> Iterator[str]:
    fits_wide_gaps = _LABEL_WIDTH + sum(2 + _width(column) for column in columns) <= _WIDTH

    def row(label: str, words: list[str]) -> str:
        line = label.ljust(_LABEL_WIDTH)
        for column, word in zip(columns, words, strict=True):
            shown = f"\x1b[{_COLOURS[word]}m{word}\x1b[0m" if colour and label else word
            line += ("  " if fits_wide_gaps else " ") + shown + " " * (_width(column) - len(word))
        return line.rstrip()

    yield row("", [printable(column.name) for column in columns])
    for name, label in _LABELS.items():
        yield row(label, [_WORDS[column.protections[name].state] for column in columns])


def _group_unprobed(columns: list[BackendFindings]) -> list[list[BackendFindings]]:
    alike: dict[object, list[BackendFindings]] = {}
    for column in columns:
        if not column.protections:
            alike.setdefault((column.available, column.reason, column.remedy), []).append(column)
    return list(alike.values())


def _unprobed_lines(columns: list[BackendFindings]) -> Iterator[str]:
    first, names = columns[0], ", ".join(column.name for column in columns)
    state = "not probed" if first.available else "not available"
    yield from _wrap(f"{names} ({state})", "")
    yield from _wrap(str(first.reason), "  ")
    if first.remedy:
        yield ""
        yield from (f"  {printable(line)}".rstrip() for line in first.remedy.splitlines())


def _notes(column: BackendFindings, probed: list[BackendFindings]) -> Iterator[str]:
    if remarks := list(_remarks(column, probed)):
        yield from _wrap(f"{column.name} (isolation: {column.isolation})", "")
    for remark in remarks:
        yield from _wrap(remark, "  ")


def _remarks(column: BackendFindings, probed: list[BackendFindings]) -> Iterator[str]:
    """Cells with the same explanation share one."""
    alike: dict[tuple[State, str], list[str]] = {}
    for name, cell in column.protections.items():
        if cell.fix or cell.state not in (State.HELD, State.BUSY):
            alike.setdefault((cell.state, cell.fix or cell.observed), []).append(name)
    for (state, explanation), names in alike.items():
        yield f"{_WORDS[state]} ({_listed(names)}): {explanation}"
    explained = {explanation for _, explanation in alike}
    if defaults := column.unenforced_defaults:
        others = [each for each in dict.fromkeys(defaults.values()) if each not in explained]
        yield "; ".join([f"defaults not enforced: {', '.join(defaults)}", *others])
    cells = column.protections.items()
    lacking = [name for name, cell in cells if cell.state in (State.MISSING, State.FAILED)]
    enforcers = {
        name: enforcer for name in lacking if (enforcer := _backend_enforcing([name], probed))
    }
    if enforcers and (better := _backend_enforcing(list(enforcers), probed)):
        which = "all of these" if len(enforcers) == len(lacking) else _listed(list(enforcers))
        yield f"fix ({which}): `export HUTCH_BACKEND={better}`"


def _listed(names: list[str]) -> str:
    return ", ".join(_LABELS[name] for name in names) if len(names) < len(_LABELS) else "all"


def _backend_enforcing(names: list[str], probed: list[BackendFindings]) -> str | None:
    for column in probed:
        cells = column.protections
        is_sound = all(cell.state != State.FAILED for cell in cells.values())
        if is_sound and all(cells[n].claimed and cells[n].state == State.HELD for n in names):
            return column.name
    return None


def _summary(findings: Findings, preferred: str | None) -> Iterator[str]:
    choice = f"auto picks {findings.auto}." if findings.auto else "auto finds no backend here."
    if preferred and preferred != "auto":
        choice += f" HUTCH_BACKEND={preferred} is used in its place."
    yield from _wrap(choice, "")
    failed, errors = findings.count(State.FAILED), findings.count(State.ERROR)
    if failed:
        yield f"Claimed protections that FAILED: {failed}. Do not rely on them, and report this."
    if findings.count(State.BUSY):
        yield "busy: under this much load, code with no limit would be as slow. Try again."
    if errors:
        yield f"Probes that could not run, and so prove nothing: {errors}."
    if not any(column.protections for column in findings.backends):
        yield "Nothing was probed."
    elif not failed and not errors:
        yield "No claimed protection failed."


def _wrap(text: str, indent: str) -> Iterator[str]:
    text = printable(" ".join(text.split()))
    text = re.sub(r"`[^`]*`", lambda command: command[0].replace(" ", _NO_BREAK), text)
    for line in textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    ):
        yield line.replace(_NO_BREAK, " ")
