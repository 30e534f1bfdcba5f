"""What makes rare orders of events common: garbage collection and pauses at random, and a busy machine."""

import contextlib
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time

_LONGEST_PAUSE = 0.08  # seconds

# It takes about a fifth of a core, in bursts. It ends with its parent, however that ends.
_BUSY = """
import os, random, sys, time
while os.getppid() == int(sys.argv[1]):
    pause = time.monotonic() + random.uniform(0, 0.01)
    while time.monotonic() < pause:
        pass
    time.sleep(random.uniform(0, 0.04))
"""


def collect_garbage_at_random(seed):
    """From now on, in this process and in the workers that it forks, each collection draws the time of the next."""
    draw = random.Random(seed)

    def schedule(phase, info):
        if phase == "stop":
            gc.set_threshold(round(10 ** draw.uniform(1, 4)), draw.randint(1, 5), draw.randint(1, 5))

    gc.callbacks.append(schedule)
    # Python puts off full collections in proportion to what the last one kept. Now that is next to nothing.
    gc.freeze()
    gc.collect()


def hold_up_at_random(worker):
    """A `worker_init_fn`. The worker's threads pause as they would on a crowded machine, which costs no CPU time."""
    draw = random.SystemRandom()

    def pause_main_thread(*_):
        time.sleep(draw.uniform(0, _LONGEST_PAUSE))
        signal.setitimer(signal.ITIMER_VIRTUAL, draw.uniform(0.001, _LONGEST_PAUSE / 2))

    def wake_late(frame, event, function):
        """For the other threads, such as the one that sends batches off. `Condition.wait` returns when they wake."""
        if event == "return" and frame.f_code is threading.Condition.wait.__code__ and draw.random() < 0.5:
            time.sleep(draw.uniform(0, _LONGEST_PAUSE))

    signal.signal(signal.SIGVTALRM, pause_main_thread)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
    threading.setprofile(wake_late)


@contextlib.contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-I", "-S", "-c", _BUSY, str(os.getpid())]) as process:
        try:
            yield
        finally:
            process.kill()
