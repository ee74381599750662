"""Draws the README's picture from the tables in `docs/performance.md`. It measures nothing.

After changing one of those tables, run `python -m benchmarks.picture`.
"""

import argparse
import itertools
import pathlib

import matplotlib.pyplot as plt

DOCS = pathlib.Path(__file__).parents[1] / "docs"
COLOURS = {"Optax": "#a6adb5", "optx": "#1f6fb4", "optx, fused": "#e8892b"}


def table(heading):
    """The first table under a heading, as dicts. An empty first cell repeats the one above."""
    section = (DOCS / "performance.md").read_text().split(f"# {heading}\n")[1]
    lines = section[section.index("\n|") :].strip().split("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    for above, row in itertools.pairwise(rows):
        row[0] = row[0] or above[0]
    return [dict(zip(header, row)) for row in rows]


def cell(heading, column, *first_cells):
    (row,) = (r for r in table(heading) if tuple(r.values())[: len(first_cells)] == first_cells)
    return row[column]


def peaks(set_up):
    columns = {"Optax": "Optax", "optx": "`make_step`"}
    return {name: cell("The peak of a whole step", c, set_up) for name, c in columns.items()}


def kernels(heading, work):
    return {name: cell(heading, "Kernels", work, name) for name in ("Optax", "optx")}


def milliseconds(work):
    rows = {"Optax": "Optax", "optx": "optx", "optx, fused": "`fused`"}
    heading = "A large model on a CPU"
    return {name: cell(heading, "ms", work, library) for name, library in rows.items()}


def draw(ax, title, source, groups):
    """A group of labelled bars for each piece of work, from the top down."""
    y = 0.0
    for work, bars in groups.items():
        ax.annotate(work, (0, y), (4, 0), textcoords="offset points", va="center")
        for name, text in bars.items():
            y += 1
            bar = ax.barh(y, float(text.replace(",", "")), 0.88, color=COLOURS[name], label=name)
            ax.bar_label(bar, [text], padding=3)
        y += 1.5
    ax.set_title(title, loc="left", weight="bold", pad=36)
    ax.text(0, 1.02, source, transform=ax.transAxes, va="bottom", color="#444444")
    ax.set(xticks=[], yticks=[], ylim=(y - 0.8, -0.8))
    ax.margins(x=0.16)
    ax.spines[["top", "right", "bottom"]].set_visible(False)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    plt.rcParams["font.size"] = 11
    figure, (memory, gpu, cpu) = plt.subplots(1, 3, figsize=(12, 4.8), layout="constrained")
    recipe = "Guard, clip, AdamW, lookahead, EMA"
    draw(
        memory,
        "Peak memory of a training step",
        "Bytes a parameter, optx with make_step.\nCompiler's count for an H100.",
        {
            "AdamW in float32": peaks("float32 AdamW"),
            "bfloat16 weights; moments in 8 bits (Optax: 16)": peaks(
                "bfloat16 weights, 8-bit moments, a clip and a guard"
            ),
            "The same, accumulating gradients": peaks(
                "The same inside `accumulate`, with a bfloat16 sum"
            ),
        },
    )
    draw(
        gpu,
        "GPU kernels in the optimizer's step",
        "GPT-2 small.\nCompiler's count for an H100.",
        {
            "Clip and AdamW": kernels("AdamW and its chains", "clip + AdamW"),
            recipe: kernels("AdamW and its chains", "Guarded recipe"),
            "Muon": kernels("Muon", "GPT-2 small, one device"),
        },
    )
    draw(
        cpu,
        "CPU time of the optimizer's step",
        "Milliseconds for 28 million parameters.\nTimed on 2 CPU cores.",
        {
            "AdamW": milliseconds("AdamW"),
            "Clip and AdamW": milliseconds("clip + AdamW"),
            recipe: milliseconds("Guarded recipe"),
        },
    )
    bars = dict(zip(*reversed(cpu.get_legend_handles_labels())))
    figure.legend(bars.values(), bars, loc="outside lower left", ncols=3, frameon=False)
    figure.text(0.99, 0.03, "Shorter is better. Nothing was run on a GPU.", ha="right")
    figure.savefig(DOCS / "images/results.png", dpi=110)


if __name__ == "__main__":
    main()
