"""One OpInfo op as a model, and the verdict on it. `yardstick` describes the method."""

import copy
import random
import warnings
from unittest import mock

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

import shark

OPS = {op.full_name: op for op in database.op_db}
SAMPLES = 4
RTOL, ATOL = 1e-4, 1e-5

SHAPED_BY_DATA = {"argwhere", "masked_select", "nonzero", "unique", "unique_consecutive"}
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


class LeftOut(Exception):
    """The reason why an op or a sample is not counted."""


class Samples(torch.nn.Module):
    """Calls an op once for each sample. The samples' tensors are the inputs, and the rest is constant."""

    def __init__(self, op, samples):
        super().__init__()
        self.op = op
        self.leaves, self.layout = pytree.tree_flatten(
            [(sample.input, sample.args, sample.kwargs) for sample in samples],
            is_leaf=lambda value: isinstance(value, torch.Size),
        )

    def inputs(self):
        return tuple(copy.deepcopy(leaf.detach()) for leaf in self.leaves if torch.is_tensor(leaf))

    def forward(self, *tensors):
        given = iter(tensors)
        calls = pytree.tree_unflatten([next(given) if torch.is_tensor(x) else x for x in self.leaves], self.layout)
        results = [self.op(first, *args, **kwargs) for first, args, kwargs in calls]
        return [leaf for leaf in pytree.tree_leaves(results) if torch.is_tensor(leaf)]


def judge(name, seed=0):
    """The verdict, and the reason for it."""
    # The database seeds random ops itself, which would hide that they are random.
    unseeded = mock.patch.object(database, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), unseeded:
        try:
            model = Samples(OPS[name], choose(OPS[name], seed))
        except LeftOut as reason:
            return "left out", str(reason)
        given, original = model.inputs(), model.inputs()
        expected = [*model(*original), *original]  # Some ops write to their inputs.
        try:
            actual = [*shark.SharkRunner(model, model.inputs(), verify=False, threads=1)(*given), *given]
        except shark.SharkError as error:
            return "refused", f"{type(error).__name__}: {error}"
    actual = list(map(torch.as_tensor, actual))  # A call without inputs returns NumPy's arrays.
    try:
        torch.testing.assert_close(actual, expected, rtol=RTOL, atol=ATOL, equal_nan=True)
        for ours, theirs in zip(actual, expected, strict=True):
            assert theirs.is_floating_point() or theirs.is_complex() or ours.equal(theirs), "Integers differ."
    except AssertionError as error:
        return "wrong", str(error)
    return "right", ""


def choose(op, seed):
    """A usable sample from each of up to SAMPLES equal parts of the op's list."""
    if torch.float32 not in op.supported_dtypes("cpu") or op.name.startswith("jiterator"):  # These are CUDA source.
        raise LeftOut("no float32 on CPU")
    if op.name in SHAPED_BY_DATA:
        raise LeftOut("shape depends on data")
    if op.name in UNINITIALISED:
        raise LeftOut("random or uninitialised")
    samples = list(op.sample_inputs("cpu", torch.float32))
    chance = random.Random(f"{op.full_name} {seed}")
    chosen, reasons = [], set()
    for part in np.array_split(range(len(samples)), SAMPLES):
        for number in chance.sample(list(part), len(part)):
            if not (reason := flaw(op, samples[number])):
                chosen.append(samples[number])
                break
            reasons.add(reason)
    model = Samples(op, chosen)
    if reasons and not any(output.numel() for output in model(*model.inputs())):
        raise LeftOut(max(reasons))
    return chosen


def flaw(op, sample):
    model = Samples(op, [sample])
    if not are_dense([leaf for leaf in model.leaves if torch.is_tensor(leaf)]):
        return "sparse, or returns no tensor"
    before = torch.get_rng_state()
    if not (outputs := model(*model.inputs())) or not are_dense(outputs):
        return "sparse, or returns no tensor"
    return None if before.equal(torch.get_rng_state()) else "random or uninitialised"


def are_dense(tensors):
    return all(tensor.layout == torch.strided for tensor in tensors)
