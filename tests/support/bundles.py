"""A small bundle in the model zoo's idioms, and a way to run it."""

import json
import os

import torch
from monai.bundle import create_workflow
from monai.engines import SupervisedTrainer, Trainer, Workflow
from monai.utils import set_determinism

from support.toys import weights


def flat_config(folder):
    """One process. Like most bundles, it has an eager cache and saves only its best network."""
    return {
        "imports": ["$import os", "$import support.toys as toys", "$import torch.distributed as dist"],
        "ranks": 1,
        "network_def": "$toys.model()",
        "network": "@network_def",
        "optimizer": {"_target_": "torch.optim.Adam", "params": "$@network.parameters()", "lr": 0.05},
        "scheduler": {
            "_target_": "torch.optim.lr_scheduler.StepLR",
            "optimizer": "@optimizer",
            "step_size": 1,
            "gamma": 0.7,
        },
        "records": "$toys.records(11)",
        "steps": [
            {"_target_": "support.toys.Log", "path": str(folder / "calls.log")},
            {"_target_": "support.toys.Sample"},
            {"_target_": "Lambdad", "keys": "image", "func": "$lambda image: image * @scale", "track_meta": False},
        ],
        "scale": 0.5,
        "dataset": {
            "_target_": "CacheDataset",
            "data": "@records",
            "transform": "@steps",
            "cache_rate": 1.0,
            "num_workers": 2,
        },
        "dataloader": {"_target_": "DataLoader", "dataset": "@dataset", "batch_size": "$4 // @ranks", "shuffle": True},
        "handlers": [
            {"_target_": "LrScheduleHandler", "lr_scheduler": "@scheduler", "print_lr": False},
            {"_target_": "ValidationHandler", "validator": "@evaluator", "interval": 1},
            {"_target_": "StatsHandler", "iteration_log": False},
        ],
        "trainer": {
            "_target_": "SupervisedTrainer",
            "device": "cpu",
            "max_epochs": 3,
            "train_data_loader": "@dataloader",
            "network": "@network",
            "optimizer": "@optimizer",
            "loss_function": {"_target_": "torch.nn.MSELoss"},
            "train_handlers": "@handlers",
            "decollate": False,
        },
        "val_records": "$toys.records(5)",
        "val_dataset": "$monai.data.CacheDataset(@val_records, @steps)",
        "val_loader": {"_target_": "DataLoader", "dataset": "@val_dataset"},
        "val_handlers": [
            {
                "_target_": "CheckpointSaver",
                "save_dir": str(folder),
                "save_dict": {"network": "@network"},
                "save_key_metric": True,
                "key_metric_filename": "best.pt",
            }
        ],
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "cpu",
            "val_data_loader": "@val_loader",
            "network": "@network",
            "key_val_metric": {
                "mae": {
                    "_target_": "MeanAbsoluteError",
                    "output_transform": "$monai.handlers.from_engine(['pred', 'label'])",
                }
            },
            "val_handlers": "@val_handlers",
        },
        "initialize": ["$monai.utils.set_determinism(3)"],
        "run": ["$@trainer.run()"],
    }


START_GROUP = "$dist.init_process_group('gloo')"
MULTI = {
    "ranks": "$dist.get_world_size()",
    "network": {"_target_": "torch.nn.parallel.DistributedDataParallel", "module": "@network_def"},
    "trainer#train_handlers": "$@handlers[: -1 if dist.get_rank() > 0 else None]",
    "evaluator#val_handlers": "$None if dist.get_rank() > 0 else @val_handlers",
    "initialize": [START_GROUP, "$monai.utils.set_determinism(3)", "$setattr(@handlers#1, 'interval', 1)"],
}
SAMPLERS = {
    "dataloader#shuffle": False,
    "dataloader#sampler": {"_target_": "DistributedSampler", "dataset": "@dataset", "even_divisible": True},
    "val_loader#sampler": {"_target_": "DistributedSampler", "dataset": "@val_dataset", "shuffle": False},
}


def run_bundle(
    folder, *configs, workflow="epochwise.BundleWorkflow", trainer="trainer", evaluator="evaluator", **options
):
    files = [str(folder / f"{index}-{os.getpid()}.json") for index in range(len(configs))]
    for file, config in zip(files, configs):
        with open(file, "w") as text:
            json.dump(config, text)
    try:
        flow = create_workflow(workflow, files, **options)
        flow.run()
    finally:
        set_determinism(None)
    built = flow.parser.ref_resolver.resolved_content
    state = built[evaluator].state if evaluator else None
    return (
        weights(built["network"]),
        state and (state.metrics["mae"], state.best_metric_epoch),
        built[trainer].state.data_report,
    )


class BatchLoss(torch.nn.MSELoss):
    batch = True


class CpuAmpTrainer(SupervisedTrainer):
    """The scaler that MONAI makes in `run` is disabled without a GPU, and so has no state."""

    def run(self):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_interval=2)
        Workflow.run(self)


class DetectorTrainer(Trainer):
    """As the zoo's detection bundle has it: no `.network`."""

    def __init__(
        self, device, max_epochs, train_data_loader, network, optimizer, loss_function, train_handlers, **more
    ):
        super().__init__(device, max_epochs, train_data_loader, handlers=train_handlers, **more)
        self.detector, self.optimizer = torch.nn.ModuleDict({"network": network}), optimizer

    def _iteration(self, engine, batch):
        engine.optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(engine.detector.train()["network"](batch["image"]), batch["label"])
        loss.backward()
        engine.optimizer.step()
        return {"loss": loss.item()}


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.after = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > 0:
            self.after.step()
        return [group["lr"] for group in self.optimizer.param_groups]
