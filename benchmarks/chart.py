"""Draw the README's chart from a run's figures.

python benchmarks/run.py batch paced pandas docker-exec --json > figures.json
python benchmarks/chart.py < figures.json > docs/speed.svg
"""

import json
import sys
from html import escape

# By benchmark: its heading, and the label of each contender that is shown. One that the
# figures lack is left out.
PANELS = {
    "batch": (
        "164 HumanEval-sized programs with every core busy, for each program",
        {"hutch": "hutch", "subprocess pool": "subprocess, uncontained"},
    ),
    "paced": (
        "print(1), in a fresh sandbox",
        {"hutch": "hutch", "subprocess": "subprocess, uncontained", "bubblewrap": "bubblewrap"},
    ),
    "pandas": (
        "A small pandas script",
        {"hutch": "hutch, preloaded", "subprocess": "subprocess, uncontained"},
    ),
    "docker-exec": (
        "A command in an open container",
        {"hutch": "hutch on Docker", "docker exec": "docker exec"},
    ),
}
_WIDTH, _MARGIN, _BARS_AT, _LONGEST_BAR, _LINE = 640, 16, 190, 360, 22
_OWN, _OTHER = "#1a7f64", "#a8b1ba"


def draw(figures):
    rows = {row["name"]: row["contenders"] for row in figures["benchmarks"]}
    shapes, y = [], 0
    for name, (heading, labels) in PANELS.items():
        if name not in rows:
            continue
        y += _LINE + 8
        shapes.append(_text(_MARGIN, y, heading, "bold"))
        medians = {contender: rows[name][contender]["median"] for contender in labels}
        for contender, median in medians.items():
            y += _LINE
            length = round(_LONGEST_BAR * median / max(medians.values()))
            fill = _OWN if contender == "hutch" else _OTHER
            shapes += [
                _text(_MARGIN, y, labels[contender]),
                f'<rect x="{_BARS_AT}" y="{y - 12}" width="{length}" height="15" fill="{fill}"/>',
                _text(_BARS_AT + length + 6, y, f"{median:.1f} ms"),
            ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + _MARGIN}" '
            'font-family="sans-serif" font-size="13" fill="#1f2328">',
            '<rect width="100%" height="100%" rx="6" fill="#ffffff"/>',
            *shapes,
            "</svg>",
        ]
    )


def _text(x, y, words, weight="normal"):
    return f'<text x="{x}" y="{y}" font-weight="{weight}">{escape(words)}</text>'


if __name__ == "__main__":
    print(draw(json.load(sys.stdin)))
