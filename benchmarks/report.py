"""From samples to figures, verdicts and text."""

import math
import statistics
import textwrap


def percentile(samples, rank):
    """By nearest rank, so that it is a value that was really seen."""
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


def summarise(benchmark, outcomes):
    """Plain JSON values."""
    medians = {
        name: statistics.median(outcome.samples)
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
                "p95": percentile(outcome.samples, 95),
                "ratio": medians[name] / baseline if baseline else None,
            }
    return {
        "name": benchmark.name,
        "title": benchmark.title,
        "note": benchmark.note,
        "unit": benchmark.unit,
        "contenders": contenders,
        "targets": [
            _judge(target, subject, benchmark.unit, medians)
            for subject in (benchmark.subject, *benchmark.more_subjects)
            for target in benchmark.targets
        ],
    }


def _judge(target, subject, unit, medians):
    bound = "under" if target.strictly else "at most"
    scale = f"x {target.against}" if target.against else unit
    own, other = medians.get(subject), medians.get(target.against)
    if own is None or (target.against and not other):
        value, verdict = None, "not measured"
    else:
        value = own / other if target.against else own
        met = value < target.limit if target.strictly else value <= target.limit
        verdict = "met" if met else "missed"
    wanted = f"{bound} {target.limit:g} {scale}"
    return {"subject": subject, "target": wanted, "value": value, "verdict": verdict}


def heading(machine, quick):
    lines = [f"{name:<11}{value}" for name, value in machine.items()]
    if quick:
        lines.append("\nA quick run: the workloads are cut down, so do not quote its figures.")
    return "\n".join(lines) + "\n"


def render(row):
    lines = [f"{row['name']}: {row['title']} ({row['unit']})"]
    lines += textwrap.wrap(row["note"], 100, initial_indent="  ", subsequent_indent="  ")
    lines.append(_columns("", "median", "p95", "ratio", "samples"))
    for name, figures in row["contenders"].items():
        if "median" in figures:
            numbers = (_number(figures[key]) for key in ("median", "p95", "ratio"))
            lines.append(_columns(name, *numbers, figures["samples"]))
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
    return f"{value:.3f}" if value < 10 else f"{value:.1f}"
