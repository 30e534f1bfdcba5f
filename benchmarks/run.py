"""Runs the benchmarks (Linux only), and writes their tables and plot to runs/bench.

python benchmarks/run.py [NAME ...]
"""

import importlib
import logging
import sys
import warnings
from pathlib import Path

import torch
from matplotlib.figure import Figure

NAMES = ("steps", "cache_scale", "cache_reads", "resuming", "threads", "lmdb_reads")
OUT = Path("runs/bench")


def plot(figures):
    reads = {each.name.removeprefix("Warm read, "): each.value for each in figures if each.name.startswith("Warm read")}
    names = sorted(reads, key=reads.get, reverse=True)
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    colors = ["#1b7f79" if name.startswith("Shared") else "#a8adb3" for name in names]
    axes.bar_label(axes.barh(names, [reads[name] for name in names], color=colors), fmt="%.1f", padding=3)
    axes.set_xlabel("ms per warm read: a random 96³ crop of a full-size scan and its label")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(OUT / "warm_reads.png", dpi=110)


def main(names):
    if unknown := set(names) - set(NAMES):
        sys.exit(f"The benchmarks are {', '.join(NAMES)}, got {', '.join(unknown)}.")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # as in a loader's worker
    OUT.mkdir(parents=True, exist_ok=True)
    for name in names or NAMES:
        figures = list(importlib.import_module(name).measure())
        table = "\n".join(["| Measure | Result | Target |", "|---|---|---|", *(each.row() for each in figures)])
        print(f"\n## {name}\n\n{table}", flush=True)
        (OUT / f"{name}.md").write_text(table + "\n")
        if name == "cache_reads":
            plot(figures)


if __name__ == "__main__":
    main(sys.argv[1:])
