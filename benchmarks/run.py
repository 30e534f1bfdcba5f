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

NAMES = ("steps", "invariance", "scale", "cache_scale", "epochs", "cache_reads", "resuming", "threads", "lmdb_reads")
OUT = Path("runs/bench")


def plot(figures):
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    for axes, workers in zip(figure.subplots(1, 2, sharex=True, sharey=True), (0, 2)):
        start = f"pos/neg crop, {workers} workers: "
        ms = {each.name.removeprefix(start): each.value for each in figures if each.name.startswith(start)}
        names = ["TorchIO", "CacheDataset", "hand-tuned MONAI", "epochwise", "floor"]
        colors = ["#1b7f79" if name == "epochwise" else "#a8adb3" for name in names]
        axes.bar_label(axes.barh(names, [ms[name] for name in names], color=colors), fmt="%.1f", padding=3)
        axes.set_title(f"{workers} workers", fontsize=10)
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("ms per record of a warm epoch: four 96³ crops, guided by the label", fontsize=10)
    figure.savefig(OUT / "warm_epochs.png", dpi=110)


def main(names):
    if unknown := set(names) - set(NAMES):
        sys.exit(f"The benchmarks are {', '.join(NAMES)}, got {', '.join(unknown)}.")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # as in a loader's worker
    OUT.mkdir(parents=True, exist_ok=True)
    for name in names or NAMES:
        figures = list(importlib.import_module(name).measure())
        table = "\n".join(["| Measure | Result |", "|---|---|", *(each.row() for each in figures)])
        print(f"\n## {name}\n\n{table}", flush=True)
        (OUT / f"{name}.md").write_text(table + "\n")
        if name == "epochs":
            plot(figures)


if __name__ == "__main__":
    main(sys.argv[1:])
