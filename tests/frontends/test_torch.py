import inspect

import numpy as np
import pytest
import torch
from support import Function, as_torch, assert_close, bert_inputs, matches_torch, normal, ops, tiny_bert

import shark


def test_a_hugging_face_model_works_as_it_comes():
    model, inputs = tiny_bert(), as_torch(bert_inputs(batch=2, length=19))
    runner = shark.SharkRunner(model, inputs)
    with torch.no_grad():
        expected = model(**inputs)
    called, forwarded = runner(inputs["input_ids"], **dict(list(inputs.items())[1:])), runner.forward(inputs)
    assert type(called) is type(forwarded) is type(expected)
    assert isinstance(called.last_hidden_state, torch.Tensor)
    assert isinstance(forwarded.pooler_output, np.ndarray)
    assert_close(called, expected)
    assert ops(runner).count("attention") == ops(runner).count("3 matmuls as one") == 2
    assert sum(row.matmuls for row in runner.dispatches if row.source == "untuned") == 17


def test_weights_are_a_snapshot():
    model, x = torch.nn.Linear(32, 32), normal(4, 32)
    runner = shark.SharkRunner(model, (x,))
    before = runner.forward((x,))
    for parameter in model.parameters():
        parameter.data.zero_()
    np.testing.assert_array_equal(runner.forward((x,)), before)
    assert before.any()


def test_ops_without_a_generated_kernel_go_to_iree():
    layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.MaxPool2d(2), torch.nn.Flatten()]
    runner = matches_torch(
        torch.nn.Sequential(*layers, torch.nn.Linear(36, 5), Function(lambda x: x.cumsum(1))).eval(), normal(2, 3, 8, 8)
    )
    assert {row.source for row in runner.dispatches} == {"IREE", "untuned"}


def test_nested_outputs_and_constant_arguments():
    def function(pair, scale):
        return {"sum": (pair[0] + pair[1]) * scale, "rest": [None, (pair[0], 3)]}

    x, y = normal(3), normal(3, seed=1)
    runner = shark.SharkRunner(Function(function), ([x, y], 2.0))
    output = runner([y, x], 2.0)
    np.testing.assert_allclose(output["sum"], (x + y) * 2)
    assert output["rest"][0] is None and output["rest"][1][1] == 3
    np.testing.assert_array_equal(output["rest"][1][0], y)
    with pytest.raises(shark.InputError, match=r"expected 2\.0, which is compiled in, got 3\.0"):
        runner([y, x], 3.0)


def test_a_number_is_compared_in_the_tensors_type():
    matches_torch(Function(lambda x: (x == 0.1, x > 0.1)), np.array([0.1, 0.2], np.float32), tolerance=0)


@pytest.mark.parametrize("bad", [10, -1, 2**40])
def test_an_index_that_pytorch_rejects_raises(bad):
    runner = shark.SharkRunner(torch.nn.Embedding(10, 8), (np.array([1, 2]),))
    with pytest.raises(shark.InputError, match=f"Index {bad} is out of range for aten.embedding"):
        runner(np.array([1, bad]))


class Branching(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x


class Unsupported(torch.nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x)


class Random(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.dropout(x, 0.5)


@pytest.mark.parametrize(("layer", "cause"), [(Branching, "data"), (Unsupported, "eigh"), (Random, "random")])
def test_what_cannot_be_compiled_is_named_with_its_line(layer, cause):
    with pytest.raises(shark.SharkError, match=cause) as error:
        shark.SharkRunner(torch.nn.Sequential(layer()), (normal(3, 3),))
    assert f"test_torch.py:{inspect.getsourcelines(layer)[1] + 2}" in str(error.value)
