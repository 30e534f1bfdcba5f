"""The small training job of the device tests: under an engine, as a plain loop, and as stock code."""

from dataclasses import dataclass, field

import torch
from ignite.engine import Events
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedTrainer
from torch.nn.parallel import DistributedDataParallel

from epochwise import GlobalLoss, PipelineHandler, prepare
from support.gpus import own_gpu
from support.ranks import world
from support.toys import Sample, model, records, weights


@dataclass
class Job:
    records: int = 11
    batch_size: int = 4  # over all ranks
    epochs: int = 2
    autocast: torch.dtype | None = None  # Without it, the job is in float64, where layouts agree closely.
    scale: float = 2.0**8  # of the gradients, in float16
    fused: bool = False
    invariant: bool = False
    layers: tuple = ()  # of the network, which else is a plain one
    loss: object = field(default_factory=torch.nn.MSELoss)

    def build(self):
        """On this rank's GPU."""
        network = torch.nn.Sequential(*self.layers) if self.layers else model()
        network = network.to(own_gpu(), self.dtype)
        self.network = DistributedDataParallel(network, device_ids=[own_gpu()]) if world() > 1 else network
        self.optimizer = torch.optim.SGD(self.network.parameters(), 0.05, momentum=0.5, fused=self.fused or None)
        self.scaler = torch.amp.GradScaler("cuda", self.scale, enabled=self.autocast == torch.float16)
        dataset = Dataset(records(self.records), Sample())
        self.loader = DataLoader(dataset, batch_size=self.batch_size // world(), pin_memory=True)
        return self

    @property
    def dtype(self):
        return torch.float32 if self.autocast else torch.float64

    def pair(self, batch, *_, **__):
        return tuple(batch[key].to(self.dtype).to(own_gpu(), non_blocking=True) for key in ("image", "label"))

    def trainer(self, *handlers, **options):
        trainer = SupervisedTrainer(
            *(own_gpu(), self.epochs, self.loader, self.network, self.optimizer, self.loss),
            prepare_batch=self.pair,
            train_handlers=list(handlers),
            amp=self.autocast is not None,
            amp_kwargs={"dtype": self.autocast},
            decollate=False,
            **options,
        )
        if self.autocast:  # `run` has made a scaler by now, whose scale is too high for the first steps.
            trainer.add_event_handler(Events.STARTED, lambda: setattr(trainer, "scaler", self.scaler))
        return trainer

    def step(self, batch, loss_function):
        images, labels = self.pair(batch)
        self.optimizer.zero_grad()
        with torch.autocast("cuda", self.autocast, enabled=self.autocast is not None):
            loss = loss_function(self.network(images), labels)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def result(self):
        return weights(self.network).cpu()


def with_an_engine(job):
    job.build().trainer(PipelineHandler(seed=0, invariant=job.invariant)).run()
    return job.result()


def with_a_loop(job):
    loader = prepare(job.build().loader, network=job.network, seed=0, invariant=job.invariant)
    for _ in range(job.epochs):
        for batch in loader:
            job.step(batch, GlobalLoss(job.loss) if job.invariant else job.loss)
    return job.result()


def without_epochwise(job):
    """The oracle, for one process."""
    job.build()
    for _ in range(job.epochs):
        for batch in job.loader:
            job.step(batch, job.loss)
    return job.result()
