"""Under `no_sync`, each rank has gradients of its own when a checkpoint is saved."""

import torch

from epochwise.ranks.roll_call import roll_call
from epochwise.saving.optimizers import Optimizer
from support.ranks import rank, run_ranks


def saved_gradients():
    """One of float64, one of float16 whose sum would overflow, one that only rank 1 has, and a sparse one."""
    own = float(rank() + 1)
    gradients = [torch.full((2, 3), own).double(), torch.full((2,), own * 16384).half(), torch.full((1,), own)]
    gradients.append(torch.eye(3)[rank()].to_sparse())
    parameters = [torch.nn.Parameter(torch.zeros(each.shape, dtype=each.dtype)) for each in gradients]
    for index, parameter in enumerate(parameters):
        parameter.grad = gradients[index] if index != 2 or rank() == 1 else None
    part = Optimizer(torch.optim.SGD(parameters))
    part.collect({}, roll_call([0, 1, 2], None, None), has_stepped=False)
    return part.save()["gradients"]


def test_the_mean_over_the_ranks_is_saved():
    expected = [torch.full((2, 3), 2.0).double(), torch.full((2,), 32768.0).half(), torch.full((1,), 2 / 3)]
    expected.append(torch.full((3,), 1 / 3).to_sparse())
    torch.testing.assert_close(run_ranks(3, saved_gradients)[0], dict(enumerate(expected)))


def saved_gradient_of_own_row():
    parameter = torch.nn.Parameter(torch.zeros(2))
    parameter.grad = torch.eye(2)[rank()]
    part = Optimizer(torch.optim.SGD([parameter]))
    part.collect({}, roll_call([0, 1], None, None), has_stepped=False)
    return part.save()["gradients"][0].tolist()


def test_gradients_with_equal_sums_are_not_taken_for_equal():
    assert run_ranks(2, saved_gradient_of_own_row) == [[0.5, 0.5]] * 2
