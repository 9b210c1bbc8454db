import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Function, as_torch, assert_close, bert_inputs, cpu_entry, normal, ops, tiny_bert
from torch.export import Dim

import shark
from shark import specializing

AXES = {name: {0: "batch", 1: "seq"} for name in bert_inputs()}


@pytest.fixture(scope="module")
def bert():
    model = tiny_bert(1)
    return model, shark.SharkRunner(model, bert_inputs(batch=1, length=19), dynamic_shapes=AXES)


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (3, 5), (2, 77), (1, 512)])
def test_one_binary_of_generated_kernels_serves_every_size(bert, batch, length):
    (model, runner), inputs = bert, bert_inputs(batch, length)
    with torch.no_grad():
        assert_close(runner.forward(inputs), model(**as_torch(inputs)))
    assert {row.source for row in runner.dispatches} == {"untuned"} and "attention" in ops(runner)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (bert_inputs(1, 513), "seq must be from 1 to 512, and is 513"),
        (bert_inputs(0, 5), "batch must be at least 1, and is 0"),
        (bert_inputs(1, 5) | {"attention_mask": np.ones((2, 5), int)}, "1 in input_ids, 2 in attention_mask"),
        (bert_inputs(1, 5) | {"input_ids": np.ones(5, int)}, r"expected int64\[batch, seq\], got int64\[5\]"),
    ],
)
def test_ranges_and_shared_dimensions_are_checked(bert, inputs, message):
    with pytest.raises(shark.InputError, match=message):
        bert[1].forward(inputs)


def test_every_form_at_random_sizes(arch, write_config):
    def function(x, y, w):
        scores = x @ y.transpose(1, 2)
        return (
            F.gelu(x @ w),
            (scores + 1).transpose(1, 2).contiguous(),
            x.transpose(1, 2) @ x,
            (x[:, :, 0:1] * y[:, :, 1].unsqueeze(1)).log_softmax(-1),
            y.mean(1) + x[:, -1] + y.amax(1),
            F.scaled_dot_product_attention(x, y * 2, y, is_causal=True),
        )

    model, axes = Function(function, normal(20, 33)), ({0: "b", 1: "m"}, {0: "b", 1: "n"})
    config = write_config(cpu_entry([10, 16, 7], [3, 16, 2], match={"n": 33, "k": 20}))
    example = normal(2, 5, 20), normal(2, 6, 20)
    runner = shark.SharkRunner(model, example, "cpu", config, dynamic_shapes=axes, target=arch)
    assert [row.shape for row in runner.dispatches if row.entries] == ["?x33x20"]
    assert sum(row.matmuls for row in runner.dispatches) == 5
    for b, m, n in [(1, 1, 1), *np.random.default_rng(0).integers(1, (4, 100, 150), (40, 3))]:
        x, y = normal(b, m, 20), normal(b, n, 20, seed=1)
        with torch.no_grad():
            assert_close(runner.forward((x, y)), model(torch.as_tensor(x), torch.as_tensor(y)))


def test_dim_objects_and_relations_between_dimensions():
    model = Function(lambda past, new, mask: torch.cat([past, new]).softmax(0) * mask)
    axes = ({0: Dim("past", min=3, max=9)}, [Dim.STATIC], {0: Dim.DYNAMIC})
    runner = shark.SharkRunner(model, (normal(4), normal(2), normal(6)), dynamic_shapes=axes)
    inputs = normal(9), normal(2), normal(11)
    assert_close(runner(*inputs), model(*map(torch.as_tensor, inputs)))
    with pytest.raises(shark.InputError, match="must be 11"):
        runner(normal(9), normal(2), normal(10))
    with pytest.raises(shark.InputError, match="past must be from 3 to 9"):
        runner(normal(2), normal(2), normal(4))


def test_an_index_into_a_dynamic_axis_is_checked():
    runner = shark.SharkRunner(
        Function(lambda x, i: x[i]), (normal(4, 3), np.array([1])), dynamic_shapes=({0: "n"}, None)
    )
    assert_close(runner(normal(7, 3), np.array([-7])), normal(7, 3)[:1])
    with pytest.raises(shark.InputError, match=r"Index 7 .* has 7 entries"):
        runner(normal(7, 3), np.array([7]))


def test_code_that_acts_differently_at_size_one_is_not_run_there():
    runner = shark.SharkRunner(Function(lambda x: x.squeeze().sum(0)), (normal(3, 4),), dynamic_shapes=({0: "n"},))
    with pytest.raises(shark.InputError, match="at least 2"):
        runner(normal(1, 4))


def test_code_that_branches_on_a_size_is_refused():
    with pytest.raises(shark.ModelError, match="only where"):
        shark.SharkRunner(Function(lambda x: x * 2 if x.shape[0] % 3 else x), (normal(4),), dynamic_shapes=({0: "n"},))


@pytest.mark.parametrize(
    "axes", ["n", ({2: "n"},), ({0: "n", 1: "n"},), ({0: 1.5},), {"other": {0: "n"}}, (None, None)]
)
def test_bad_layouts_are_explained(axes):
    with pytest.raises(shark.InputError):
        shark.SharkRunner(torch.nn.ReLU(), (normal(3, 4),), dynamic_shapes=axes)


def test_tensorflow_specialises_with_shared_weights_and_a_bounded_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(specializing, "MAX_SHAPES", 2)
    model = keras.Sequential([keras.Input((40,)), keras.layers.Dense(100)])
    runner = shark.SharkRunner(model, (normal(1, 40),), dynamic_shapes=({0: "batch"},))
    expected = {rows: model(normal(rows, 40)) for rows in (64, 7, 1)}
    model.set_weights([weight * 0 for weight in model.get_weights()])
    for rows, output in expected.items():
        assert_close(runner(normal(rows, 40)), output)
    sessions = runner._session._sessions.values()
    assert len(sessions) == 2 and all(each._executable.weights is runner.executable.weights for each in sessions)
    with pytest.raises(shark.InputError, match=r"float32\[batch, 40\]"):
        runner(normal(3, 41))
    with pytest.raises(shark.SharkError, match="cannot be saved"):
        runner.save(tmp_path / "model.shark")


def test_a_softmax_of_large_products_does_not_overflow():
    model, inputs = Function(lambda x, y: (x[:, None] * y).softmax(-1)), (normal(5) * 1e12, normal(20, seed=1))
    runner = shark.SharkRunner(model, inputs, verify=False, dynamic_shapes=({0: "m"}, {0: "n"}))
    assert_close(runner.forward(inputs), model(*map(torch.as_tensor, inputs)))
