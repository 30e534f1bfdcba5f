"""Lightning's own validation loop over a prepared loader."""

import os

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from epochwise import prepare
from support.ranks import run_ranks

CASES = [1.0, 2.0, 4.0, 8.0, 16.0]


def validate():
    os.environ["LOCAL_RANK"] = os.environ["RANK"] = str(dist.get_rank())
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
    import lightning  # It takes seconds, which other tests need not spend.

    class Scorer(lightning.LightningModule):
        def val_dataloader(self):
            return prepare(DataLoader(CASES, batch_size=2), uneven="free")

        def validation_step(self, batch):
            self.log("score", batch.mean(), sync_dist=True)

    quiet = {"logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, use_distributed_sampler=False, **quiet)
    return [trainer.validate(Scorer(), verbose=False)[0]["score"] for _ in range(2)]


@pytest.mark.slow
def test_a_logged_score_is_the_mean_of_all_cases_though_the_shares_are_unequal():
    assert run_ranks(2, validate, seconds=150) == [pytest.approx([sum(CASES) / len(CASES)] * 2)] * 2
