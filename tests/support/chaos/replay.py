"""The oracle: a stock loop in one process, which trains on the samples that a job's journals name.

It makes their voxels anew. It takes the job's word only for what was drawn: the order, the crops and the masks.
"""

from dataclasses import dataclass

import torch

from support.chaos import model
from support.chaos.volumes import VALIDATION_IDS, Sample, voxels_of


@dataclass
class Replay:
    weights: torch.Tensor
    scores: dict  # by the step after which the validation ran
    best: torch.Tensor | None  # the weights that had the lowest score


class _KnownDropout(torch.nn.Module):
    masks = None

    def forward(self, values):
        if not self.training:
            return values
        return values * torch.tensor(self.masks).view(values.shape) / (1 - model.DROPOUT)


def replay(plan, steps):
    network = model.network_for(plan)
    dropout = _KnownDropout()
    if plan.invariant:
        network.dropout = dropout
    loss = model.loss_for(plan)
    optimizer = model.optimizer_for(network)
    scheduler = model.scheduler_for(optimizer)
    scores, weights = {}, {}

    def close_window():
        optimizer.step()
        optimizer.zero_grad()

    def after(period, number):
        if plan.scheduler == period:
            scheduler.step()
        if plan.validation == period and (period == "epoch" or number % model.VALIDATION_INTERVAL == 0):
            scores[number] = _score(network, plan)
            weights[number] = model.flattened(network.state_dict())

    optimizer.step()  # It has no gradients yet. Without this call, a scheduler would warn inside the first window.
    for epoch in range(1, plan.epochs + 1):
        numbers = sorted(number for number, step in steps.items() if step.epoch == epoch)
        for count, number in enumerate(numbers, 1):
            samples, dropout.masks = zip(*steps[number].rows)
            image, label = _batch(samples, plan)
            (loss(network(image), label) / plan.window).backward()
            # A trainer closes an epoch's last window in its last step, and the loop only when it has run out of steps.
            if count % plan.window == 0 or (count == len(numbers) and plan.driver == "engine"):
                close_window()
            after("step", number)
        if len(numbers) % plan.window and plan.driver == "loop":
            close_window()
        after("epoch", numbers[-1])

    best = weights[min(scores, key=scores.get)] if scores else None
    return Replay(model.flattened(network.state_dict()), scores, best)


def _batch(samples, plan):
    images, labels = zip(*(voxels_of(sample, plan) for sample in samples))
    return model.thinned({"image": torch.stack(images), "label": torch.stack(labels)})


@torch.no_grad()
def _score(network, plan):
    image, label = _batch([Sample(number, (0, 0, 0)) for number in VALIDATION_IDS], plan)
    score = (network.eval()(image) - label).abs().mean().item()
    network.train()
    return score
