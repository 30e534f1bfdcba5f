"""Accelerate with a prepared loader. Any number of ranks trains the model of one process.

python examples/with_accelerate.py
torchrun --standalone --nproc_per_node 2 examples/with_accelerate.py
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from monai.losses import DiceLoss

import epochwise
from disc_data import disc_loader, disc_network

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/accelerate"))
    out = parser.parse_args().out
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(0)
    network, loss_function = disc_network(), DiceLoss(sigmoid=True)
    # The loader stays out of this call, because epochwise deals the records to the ranks.
    model, optimizer = accelerator.prepare(network, torch.optim.SGD(network.parameters(), 0.5, momentum=0.9))
    loader = disc_loader(accelerator.num_processes)
    with epochwise.prepare(loader, network=model, cache=True, seed=0, device=accelerator.device) as loader:
        for epoch in loader.epochs(3):
            for batch in loader:
                optimizer.zero_grad()
                loss = loss_function(model(batch["image"]), batch["label"])
                accelerator.backward(loss)
                optimizer.step()
                loader.step_loss(loss)
            accelerator.print(f"epoch {epoch}  {loader.report}")
    if accelerator.is_main_process:
        out.mkdir(parents=True, exist_ok=True)
        torch.save(network.state_dict(), out / "model.pt")
    accelerator.end_training()
