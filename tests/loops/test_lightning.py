"""Lightning's own loops over prepared loaders."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from epochwise import prepare
from support.ranks import run_ranks

CASES = [1.0, 2.0, 4.0, 8.0, 16.0]


def fit(on_step=False):
    os.environ["LOCAL_RANK"] = os.environ["RANK"] = str(dist.get_rank())
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
    import lightning  # It takes seconds, which other tests need not spend.

    class Scorer(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

        def train_dataloader(self):
            return prepare(DataLoader(CASES, batch_size=2), network=self)

        def training_step(self, batch):
            self.log("loss", batch.mean(), on_step=False, on_epoch=True, sync_dist=True)
            return self.weight * batch.mean()

        def val_dataloader(self):
            return prepare(DataLoader(CASES, batch_size=2), uneven="free")

        def validation_step(self, batch):
            self.log("score", batch.mean(), on_step=on_step, sync_dist=True)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "max_epochs": 2}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, use_distributed_sampler=False, **quiet)
    trainer.fit(Scorer())
    return [trainer.callback_metrics[name].item() for name in ("loss", "score")]


@pytest.mark.slow
def test_logged_means_are_those_of_all_cases_despite_a_filler_and_unequal_shares():
    assert run_ranks(2, fit, seconds=150) == [pytest.approx([sum(CASES) / len(CASES)] * 2)] * 2


@pytest.mark.slow
def test_syncing_each_step_of_a_validation_is_refused():
    for failure in run_ranks(2, fit, on_step=True, may_fail=True, seconds=150):
        assert "Pass on_step=False" in failure.traceback
