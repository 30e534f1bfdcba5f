"""A split between ranks is undone, and a split into folds is not, whatever its data and its seed refer to."""

import pytest
from monai.bundle import ConfigParser

from epochwise.bundle.edits import edit_config

CALL = "monai.data.partition_dataset"
CONFIG = {"world_size": 2, "rank": 1, "fold": 0, "records": "$list(range(2 * @world_size))"}


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        (f"${CALL}(@records, num_partitions=@world_size)[1]", [0, 1, 2, 3]),
        (f"${CALL}(@records, num_partitions=2)[@rank]", [0, 1, 2, 3]),
        (f"${CALL}(@records, num_partitions=2, seed=@rank)[@fold]", [0, 2]),
        (f"${CALL}({CALL}(@records, num_partitions=2)[@fold], num_partitions=@world_size)[@rank]", [0, 2]),
        ({"_target_": CALL, "data": "@records", "num_partitions": 2}, [[0, 2], [1, 3]]),
        ({"_target_": CALL, "data": "@records", "num_partitions": "@world_size"}, [[0, 1, 2, 3]] * 2),
    ],
)
def test_only_a_split_that_the_ranks_decide_is_undone(split, expected):
    parser = ConfigParser(CONFIG | {"split": split})
    list(edit_config(parser))
    assert parser.get_parsed_content("split") == expected
