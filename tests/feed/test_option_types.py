"""A value of the wrong type is refused with the option's name, and a message's text does not decide on a skip."""

import numpy as np
import pytest

from epochwise import BundleWorkflow, LMDBRecords, SharedCache, SharedCacheDataset, Stream, ThreadLoader, check

CALLS = {
    "ThreadLoader": lambda **options: ThreadLoader([1], **options),
    "check": lambda **options: check(lambda: [1], **options),
    "SharedCache": SharedCache,
    "warm": lambda **options: SharedCacheDataset([1]).warm(**options),
    "from_shards": lambda **options: Stream.from_shards(["a"], iter, **options),
    "LMDBRecords": lambda path="none", **options: LMDBRecords(path, **options),
    "BundleWorkflow": lambda **options: BundleWorkflow("none.json", **options),
}
WRONG = [
    *[("ThreadLoader", name, "False") for name in ("shuffle", "drop_last", "pin_memory", "persistent_workers")],
    *[("ThreadLoader", name, "2") for name in ("batch_size", "num_workers", "prefetch_factor", "sampler")],
    *[("ThreadLoader", name, 2) for name in ("collate_fn", "generator", "batch_sampler")],
    *[("check", name, "False") for name in ("load", "handlers", "presharded", "key")],
    *[("SharedCache", "directory", value) for value in (True, b"cache", ["cache"])],
    *[("SharedCache", "types", value) for value in (dict, None, "dict")],
    ("warm", "progress", "False"),
    *[("from_shards", "sizes", value) for value in (5, "5", {5}, np.array(5))],
    *[("LMDBRecords", name, 5) for name in ("path", "keys", "exclude")],
    *[("BundleWorkflow", name, 5) for name in ("resume_dir", "pipeline_options")],
]


@pytest.mark.parametrize(("call", "name", "value"), WRONG)
def test_the_error_names_the_option_the_rule_and_the_value(call, name, value):
    with pytest.raises(TypeError) as caught:
        CALLS[call](**{name: value})
    assert str(caught.value).startswith(f"{name} must be")
    assert str(caught.value).endswith(f"got {value!r}.")


@pytest.mark.parametrize("value", [None, 0, 1, np.True_])
def test_switches_that_a_data_loader_takes_stay_allowed(value):
    assert sorted(int(each) for each in ThreadLoader([1, 2], shuffle=value)) == [1, 2]
