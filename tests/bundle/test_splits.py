"""A split is undone only if each rank takes its own part, whatever the names in the config say."""

from monai.bundle import ConfigParser

from epochwise.bundle.edits import edit_config
from support.ranks import rank, run_ranks

CALL = "monai.data.partition_dataset"
ALL = [0, 1, 2, 3, 4, 5]
SPLITS = {
    f"${CALL}(@records, num_partitions=@world_size)[@rank]": [ALL, ALL],
    f"${CALL}(@records, num_partitions=2)[@rank]": [ALL, ALL],
    "$@parts[@rank]": [ALL, ALL],
    f"${CALL}(@records, num_partitions=2, seed=@rank)[@fold]": [[0, 2, 4]] * 2,
    f"${CALL}({CALL}(@records, num_partitions=2)[@fold], num_partitions=@world_size)[@rank]": [[0, 2, 4]] * 2,
    f"${CALL}(@records, num_partitions=3)[@rank]": [[0, 3], [1, 4]],
    f"${CALL}(@records, num_partitions=@world_size_of_the_paper)[@fold]": [[0, 3]] * 2,
}


def records_of_each(deals):
    config = {"world_size": 2, "world_size_of_the_paper": 3, "rank": rank(), "fold": 0, "records": ALL}
    config["parts"] = {"_target_": CALL, "data": "@records", "num_partitions": "@world_size"}
    parser = ConfigParser(config | {"splits": list(SPLITS)})
    list(edit_config(parser, deals=deals))
    return parser.get_parsed_content("splits")


def test_only_a_split_between_the_ranks_is_undone():
    assert [list(each) for each in zip(*run_ranks(2, records_of_each, True))] == list(SPLITS.values())


def test_presharded_data_keeps_its_split():
    assert [each[0] for each in run_ranks(2, records_of_each, False)] == [[0, 2, 4], [1, 3, 5]]
