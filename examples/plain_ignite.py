"""A plain Ignite engine on two ranks, over a stream of unknown length: python examples/plain_ignite.py"""

import tempfile

import torch
import torch.distributed as dist
from ignite.engine import Events, create_supervised_trainer
from torch.utils.data import DataLoader

import epochwise


def records():
    """Cheap to produce, and nobody knows how many there are. 101 does not divide between the ranks."""
    yield from range(101)


def load(record):
    x = torch.tensor([record / 100])
    return x, 3 * x + 1


def train(rank, ranks, folder):
    has_gpus = torch.cuda.device_count() >= ranks  # NCCL needs a GPU for each rank.
    device = torch.device("cuda", rank) if has_gpus else torch.device("cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.4), torch.nn.MSELoss(), device)
    epochwise.PipelineHandler(network=model).attach(trainer)
    if rank == 0:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: print(trainer.state.data_report))

    trainer.run(DataLoader(epochwise.Stream(records, load, shuffle=32), batch_size=4), max_epochs=8)
    if rank == 0:
        print(f"y = {model.module.weight.item():.2f} x + {model.module.bias.item():.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (2, folder), nprocs=2)
