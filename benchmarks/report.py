"""From samples to figures, verdicts and text."""

import math
import statistics
import textwrap

# The keys of a contender's figures, and their columns' titles.
_TITLES = {
    **{key: key for key in ("median", "p95", "ratio", "samples")},
    "cpu_tree": "tree CPU",
    "cpu_machine": "all CPU",
    "cpu_caller": "own CPU",
    "cores_fed": "cores fed",
}
_LEGEND = """\
CPU times are means, teardown included: of the contender's whole process tree, of all the machine
(which adds the kernel's threads, and anything else that ran), and of the caller's own process."""


def percentile(samples, rank):
    """By nearest rank, so that it is a value that was really seen."""
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


def summarise(benchmark, outcomes):
    """Plain JSON values."""
    medians = {
        name: float(statistics.median(outcome.samples))
        for name, outcome in outcomes.items()
        if not outcome.problem
    }
    baseline = medians.get(next(iter(outcomes))) if len(outcomes) > 1 else None
    contenders = {}
    for name, outcome in outcomes.items():
        if outcome.problem:
            contenders[name] = dict([outcome.problem])
        else:
            contenders[name] = {
                "samples": len(outcome.samples),
                "median": medians[name],
                "p95": float(percentile(outcome.samples, 95)),
                "ratio": medians[name] / baseline if baseline else None,
                **_cpu_figures(benchmark, outcome),
            }
    targets = [
        _judge(target, subject, benchmark.unit, medians)
        for target in benchmark.targets
        for subject in target.subjects or (benchmark.subject, *benchmark.more_subjects)
    ]
    if benchmark.cores_fed:
        cores = contenders[benchmark.subject].get("cores_fed")
        met = cores is not None and cores >= benchmark.cores_fed
        wanted = f"feeds at least {benchmark.cores_fed} cores"
        targets.append(_verdict(benchmark.subject, wanted, cores, met))
    return {
        "name": benchmark.name,
        "title": benchmark.title,
        "note": benchmark.note,
        "unit": benchmark.unit,
        "contenders": contenders,
        "targets": targets,
    }


def _cpu_figures(benchmark, outcome):
    if not benchmark.is_timed or not outcome.count:
        return {}
    means = {name: 1000 * seconds / outcome.count for name, seconds in outcome.cpu.items()}
    figures = {f"cpu_{name}": means.get(name) for name in ("tree", "machine", "caller")}
    if benchmark.cores_fed:
        figures["cores_fed"] = means.get("tree", means["machine"]) / means["caller"]
    return figures


def _judge(target, subject, unit, medians):
    bound = "under" if target.strictly else "at most"
    scale = f"x {target.against}" if target.against else unit
    own, other = medians.get(subject), medians.get(target.against)
    value = met = None
    if own is not None and (other or not target.against):
        value = own / other if target.against else own
        met = value < target.limit if target.strictly else value <= target.limit
    return _verdict(subject, f"{bound} {target.limit:g} {scale}", value, met)


def _verdict(subject, wanted, value, met):
    verdict = "not measured" if value is None else "met" if met else "missed"
    return {"subject": subject, "target": wanted, "value": value, "verdict": verdict}


def heading(machine, quick):
    lines = [f"{name:<11}{value}" for name, value in machine.items()]
    lines += ["", _LEGEND]
    if quick:
        lines.append("\nA quick run: the workloads are cut down, so do not quote its figures.")
    return "\n".join(lines) + "\n"


def render(row):
    lines = [f"{row['name']}: {row['title']} ({row['unit']})"]
    lines += textwrap.wrap(row["note"], 100, initial_indent="  ", subsequent_indent="  ")
    keys = [key for key in _TITLES if any(key in each for each in row["contenders"].values())]
    lines.append(_columns("", *map(_TITLES.get, keys)))
    for name, figures in row["contenders"].items():
        if "median" in figures:
            lines.append(_columns(name, *(_number(figures.get(key)) for key in keys)))
        else:
            ((kind, why),) = figures.items()
            lines.append(f"{_columns(name)}{kind}: {why}")
    for each in row["targets"]:
        seen = "" if each["value"] is None else f" ({_number(each['value'])})"
        lines.append(f"  target for {each['subject']}: {each['target']}: {each['verdict']}{seen}")
    return "\n".join(lines) + "\n"


def _columns(name, *cells):
    return f"  {name:<22}" + "".join(f"{cell:>10}" for cell in cells)


def _number(value):
    if value is None:
        return "-"
    if isinstance(value, int):
        return str(value)
    return f"{value:.3f}" if value < 10 else f"{value:.1f}"
