"""Two Ray Train workers share one cache, lose a worker, and end with the weights of an undisturbed run.

    python examples/ray_train.py

It needs the `ray` extra, and starts Ray on this machine.
"""

import os
import signal
import tempfile
from pathlib import Path

import ray.train.torch
import torch
from ignite.engine import Events
from monai import transforms as T
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedTrainer

import epochwise

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps Ray on the loopback interface

import ray


class Load(T.Transform):
    """Stands for reading a scan."""

    def __call__(self, case):
        image = torch.rand(1, 16, 16, generator=torch.Generator().manual_seed(case))
        return {"image": image, "label": (image > 0.5).float()}


def train(config):
    folder, rank = Path(config["folder"]), ray.train.get_context().get_world_rank()
    torch.manual_seed(0)
    layers = (
        torch.nn.Conv2d(1, 4, 3, padding=1),
        torch.nn.BatchNorm2d(4),
        torch.nn.Dropout(0.1),
        torch.nn.Conv2d(4, 1, 1),
    )
    network = ray.train.torch.prepare_model(torch.nn.Sequential(*layers))
    # The loader does not go through Ray's prepare_data_loader, which would split it a second time.
    loader = DataLoader(
        Dataset(range(21), [Load(), T.RandFlipd(["image", "label"])]), batch_size=2, shuffle=True, num_workers=1
    )
    trainer = SupervisedTrainer(
        ray.train.torch.get_device(),
        4,
        loader,
        network,
        torch.optim.Adam(network.parameters(), 0.01),
        torch.nn.BCEWithLogitsLoss(),
        train_handlers=[
            epochwise.PipelineHandler(cache=True, invariant=True),
            epochwise.ResumeHandler(folder, every=2),
        ],
    )

    @trainer.on(Events.ITERATION_STARTED(once=16))
    def lose_a_worker():
        if config["disturb"] and rank == 1 and not (folder / "lost").exists():
            (folder / "lost").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    @trainer.on(Events.EPOCH_COMPLETED)
    def note():
        if rank == 0:
            with open(folder / "log", "a") as log:
                print(f"epoch {trainer.state.epoch}: {trainer.state.data_report}", file=log)

    trainer.run()

    # A plain loop works as well.
    validation = epochwise.prepare(DataLoader(Dataset(range(21, 26), Load())), network=network, uneven="free")
    with torch.no_grad():
        hits = [((network.eval()(b["image"]) > 0) == b["label"]).float().mean().item() for b in validation]
    accuracies = validation.gather(hits)
    if rank == 0:
        torch.save((network.module.state_dict(), accuracies), folder / "result.pt")


def run(folder, disturb):
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"folder": str(folder), "disturb": disturb},
        scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=torch.cuda.device_count() >= 2),
        run_config=ray.train.RunConfig(
            storage_path=str(folder), failure_config=ray.train.FailureConfig(max_failures=1)
        ),
    ).fit()
    return torch.load(folder / "result.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # Without this file in the home folder, Ray asks cloud metadata servers where it runs, even with statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=folder, RAY_USAGE_STATS_ENABLED="0")
        ray.init(num_cpus=3, include_dashboard=False)
        (calm, scores), (disturbed, _) = (run(Path(folder, str(each)), each) for each in (False, True))
        ray.shutdown()  # which prints the rest of the workers' logs
        print(*(Path(folder, str(each), "log").read_text() for each in (False, True)), sep="\n")
        print("A worker was lost:", Path(folder, "True/lost").exists())
    print(f"{len(scores)} cases, accuracy {sum(scores) / len(scores):.2f}")
    print("Largest difference in the weights:", max((calm[name] - disturbed[name]).abs().max().item() for name in calm))
