"""A job for torchrun. In its first attempt, with a step number as its second argument, rank 1 dies at that step."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from ignite.engine import Events
from ignite.handlers import Checkpoint, DiskSaver
from monai import transforms as T
from monai.data import DataLoader

from epochwise import PipelineHandler, Stream
from support.toys import Log, augmented, records, trainer_for, weights


def train(folder, fatal_step=0):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    steps = T.Compose([Log(folder / f"node{os.environ.get('GROUP_RANK')}.log"), augmented()])
    loader = DataLoader(Stream(lambda: records(15), steps, shuffle=6), batch_size=4 // ranks)
    trainer = trainer_for(loader, PipelineHandler(seed=5, cache=True), epochs=4)
    parts = {"trainer": trainer, "network": trainer.network, "optimizer": trainer.optimizer}
    saver = Checkpoint(
        parts, DiskSaver(folder, require_empty=False), filename_pattern="step{global_step}.pt", n_saved=None
    )
    if saved := sorted(folder.glob("step*.pt"), key=lambda path: int(path.stem[4:])):
        Checkpoint.load_objects(parts, saved[-1])
        (folder / "resumed").write_text(str(trainer.state.iteration))
    elif os.environ.get("RANK") == "1" and fatal_step:
        trainer.add_event_handler(
            Events.ITERATION_STARTED(once=fatal_step), lambda: os.kill(os.getpid(), signal.SIGKILL)
        )
    if trainer.state.rank == 0:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, saver)
    trainer.run()
    return weights(trainer.network)


if __name__ == "__main__":
    # torchrun keeps its store across attempts, and gloo would find the dead attempt's addresses in it.
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store), rank=rank, world_size=size
    )
    torch.save(train(Path(sys.argv[1]), int(sys.argv[2])), Path(sys.argv[1], f"weights{rank}"))
    dist.destroy_process_group()
