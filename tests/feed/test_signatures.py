"""The options have one definition, which editors and type checkers see wherever they are taken."""

import inspect

import pytest
import torch

from epochwise import CacheHandler, EpochHandler, PipelineHandler, ShardHandler, StallHandler, prepare, steps_per_epoch


def options_of(thing):
    parameters = inspect.signature(thing).parameters
    return {name: (each.annotation, each.default) for name, each in parameters.items() if name != "loader"}


def test_each_way_in_names_each_option_with_its_type():
    options = options_of(PipelineHandler)
    assert options["max_skipped"] == (int, 0)
    assert options_of(prepare) == options_of(steps_per_epoch) == options
    for part in (EpochHandler, ShardHandler, StallHandler):
        assert options_of(part).items() <= options.items()
    assert options_of(CacheHandler)["device_bytes"] == options["device_bytes"]


def test_prepare_takes_its_options_by_name_only():
    assert list(prepare(loader=[1, 2], epoch_length=3)) == [1, 2, 1]
    with pytest.raises(TypeError, match="too many positional"):
        prepare([1], torch.nn.Identity())
