"""Lightning with a prepared loader. Any number of ranks trains the model of one process.

python examples/with_lightning.py
torchrun --standalone --nproc_per_node 2 examples/with_lightning.py
"""

import argparse
import os
from pathlib import Path

import lightning
import torch
from monai.losses import DiceLoss

import epochwise
from disc_data import disc_loader, disc_network


class Segmenter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.loss_function = disc_network(), DiceLoss(sigmoid=True)

    def train_dataloader(self):
        return epochwise.prepare(disc_loader(self.trainer.world_size), network=self, cache=True, seed=0)

    def training_step(self, batch):
        return self.loss_function(self.network(batch["image"]), batch["label"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/lightning"))
    out = parser.parse_args().out
    lightning.seed_everything(0)
    model = Segmenter()
    trainer = lightning.Trainer(
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_epochs=3,
        use_distributed_sampler=False,  # epochwise deals the records to the ranks.
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model)
    if trainer.is_global_zero:
        out.mkdir(parents=True, exist_ok=True)
        torch.save(model.network.state_dict(), out / "model.pt")
