"""A plan's data, as a user would hand it to epochwise."""

import torch
from monai.data import DataLoader, Dataset

from epochwise import Stream
from support.chaos.noise import hold_up_at_random
from support.chaos.plan import SHARDS
from support.chaos.volumes import VALIDATION_IDS, training_transform, validation_transform


class Opaque(torch.utils.data.IterableDataset):
    """It splits itself between workers, and loads as it yields."""

    def __init__(self, records, transform):
        self.records = records
        self.transform = transform

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for record in self.records[worker.id :: worker.num_workers] if worker else self.records:
            yield self.transform(record)


def training_loader(plan, layout):
    batch_size = plan.batch // layout.ranks
    return _loader(_dataset(plan), layout.workers, layout, batch_size=batch_size, shuffle=plan.source == "map")


def validation_loader(plan, layout):
    dataset = Dataset([{"id": number} for number in VALIDATION_IDS], validation_transform(plan))
    return _loader(dataset, min(layout.workers, 1), layout)


def _loader(dataset, workers, layout, **options):
    if workers:
        options |= {"persistent_workers": layout.persistent, "worker_init_fn": hold_up_at_random}
    return DataLoader(dataset, num_workers=workers, **options)


def _dataset(plan):
    records = [{"id": number} for number in range(plan.records)]
    transform = training_transform(plan)
    if plan.source == "map":
        return Dataset(records, transform)
    if plan.source == "stream":
        return Stream(lambda: iter(records), transform, shuffle=5)
    if plan.source == "opaque":
        return Opaque(records, transform)
    lanes = plan.batch if plan.source == "lanes" else None
    return Stream.from_shards(range(SHARDS), lambda shard: records[shard::SHARDS], transform, shuffle=2, lanes=lanes)
