"""Runs the benchmarks (Linux only), and writes their tables and plot to runs/bench.

python benchmarks/run.py [NAME ...]
"""

import importlib
import logging
import sys
import warnings
from pathlib import Path

import torch

NAMES = ("steps", "invariance", "scale", "cache_scale", "shapes", "cache_reads", "resuming", "threads", "lmdb_reads")
NAMES += ("first_epoch", "cold_reads")
OUT = Path("runs/bench")


def table_of(figures):
    return "\n".join(["| Measure | Result |", "|---|---|", *(each.row() for each in figures)])


def main(names):
    if unknown := set(names) - set(NAMES):
        sys.exit(f"The benchmarks are {', '.join(NAMES)}, got {', '.join(unknown)}.")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # as in a loader's worker
    OUT.mkdir(parents=True, exist_ok=True)
    for name in names or NAMES:
        benchmark = importlib.import_module(name)
        figures = list(benchmark.measure())
        table = getattr(benchmark, "tables", table_of)(figures)
        print(f"\n## {name}\n\n{table}", flush=True)
        (OUT / f"{name}.md").write_text(table + "\n")
        if name == "shapes":
            benchmark.plot(figures, OUT / "warm_epochs.png")


if __name__ == "__main__":
    main(sys.argv[1:])
