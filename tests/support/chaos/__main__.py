"""Runs many trials side by side, so that they compete for the cores."""

import argparse
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch

from support.chaos.noise import busy_process
from support.chaos.plan import draw_plan
from support.chaos.trial import run_trial


def verdict_on(seed):
    plan = draw_plan(seed)
    try:
        signal = run_trial(plan)
    except Exception as error:
        text = str(error) if isinstance(error, AssertionError) else traceback.format_exc()
        print(f"seed {seed} FAILED: {text}\n    {plan}", flush=True)
        return f"FAILED with {text.partition(':')[0]}"
    return f"right after {signal.name}" if signal else "right"


def main():
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    parser.add_argument("trials", type=int, nargs="?", default=500)
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("--at-once", type=int, default=len(os.sched_getaffinity(0)) * 2, help="trials side by side")
    options = parser.parse_args()

    torch.set_num_threads(1)
    verdicts, start = Counter(), time.monotonic()
    # A trial's own thread mostly waits for its ranks, so threads are enough, and they share the fork servers.
    with busy_process(), ThreadPoolExecutor(options.at_once) as pool:
        for verdict in pool.map(verdict_on, range(options.first, options.first + options.trials)):
            verdicts[verdict] += 1
            if verdicts.total() % 20 == 0 or verdicts.total() == options.trials:
                print(f"{verdicts.total()} trials in {time.monotonic() - start:.0f} s: {dict(verdicts)}", flush=True)
    return any(verdict.startswith("FAILED") for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
