"""A job for torchrun. In its first attempt, with a step number as its second argument, rank 1 dies at that step."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from ignite.engine import Events
from monai import transforms as T
from monai.data import DataLoader

from epochwise import PipelineHandler, ResumeHandler, Stream
from support.toys import Log, augmented, records, trainer_for, weights


def train(folder, fatal_step=0):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    steps = T.Compose([Log(folder / f"node{os.environ.get('GROUP_RANK')}.log"), augmented()])
    loader = DataLoader(Stream(lambda: records(15), steps, shuffle=6), batch_size=4 // ranks)
    trainer = trainer_for(loader, PipelineHandler(seed=5, cache=True), epochs=4)
    ResumeHandler(folder, every=1).attach(trainer)
    if (folder / "resume.pt").exists():
        trainer.add_event_handler(Events.STARTED, lambda: (folder / "resumed").write_text(str(trainer.state.iteration)))
    elif os.environ.get("RANK") == "1" and fatal_step:
        trainer.add_event_handler(
            Events.ITERATION_STARTED(once=fatal_step), lambda: os.kill(os.getpid(), signal.SIGKILL)
        )
    trainer.run()
    return weights(trainer.network)


if __name__ == "__main__":
    dist.init_process_group("gloo", "epochwise://")
    torch.save(train(Path(sys.argv[1]), int(sys.argv[2])), Path(sys.argv[1], f"weights{dist.get_rank()}"))
    dist.destroy_process_group()
