import gc

import numpy as np
import pytest
import torch
from support import Function, assert_close, normal

import shark
from shark.runtime import cpu
from shark.runtime.dispatches import Dispatch, Dispatches


class Scaled(torch.nn.Module):
    def forward(self, x, scale):
        return x * scale


X, SCALE = normal(2, 3), normal(3)


@pytest.fixture(scope="module")
def runner():
    return shark.SharkRunner(Scaled(), (X, SCALE))


@pytest.mark.parametrize(
    ("inputs", "messages"),
    [
        ((X,), ["expected 2 inputs (x, scale), got 1 input (x)"]),
        ({"x": X, "scales": SCALE}, ["got 2 inputs (x, scales)"]),
        (
            (X.T, SCALE.astype(np.float64)),
            ["x: expected float32[2, 3], got float32[3, 2]", "scale: expected float32[3], got float64[3]"],
        ),
        ((X, [1.0, 2.0, 3.0]), ["scale: expected a tensor, got a sequence of 3"]),
    ],
)
def test_a_bad_call_lists_expected_and_given(runner, inputs, messages):
    with pytest.raises(shark.InputError) as error:
        runner.forward(inputs)
    assert all(message in str(error.value) for message in messages)


def test_inputs_in_any_layout(runner):
    misaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for x in (misaligned, np.asfortranarray(X), X.astype(">f4"), torch.tensor(X, requires_grad=True)):
        assert_close(runner.forward((x, SCALE[::-1])), X * SCALE[::-1])


def test_a_result_outlives_later_calls_and_its_runner():
    runner = shark.SharkRunner(Scaled(), (X, SCALE))
    first = runner(X, scale=SCALE)
    runner(X * 2, SCALE)
    del runner
    gc.collect()
    np.testing.assert_array_equal(first, X * SCALE)


def test_dispatches_print_as_a_table_and_their_text_stays_text():
    rows = Dispatches([Dispatch("matmul", "4x8x2", "untuned", notes=("<b>[red]",))] * 3)
    assert repr(rows).splitlines()[-1].split() == ["3", "matmul", "4x8x2", "untuned", "<b>[red]"]
    assert "<td>&lt;b&gt;[red]</td>" in rows._repr_html_()


def test_a_containers_quota_limits_the_threads(tmp_path):
    unlimited = cpu.usable_cpus(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert cpu.usable_cpus(tmp_path) == unlimited
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert cpu.usable_cpus(tmp_path) == 1


def test_large_arrays_are_not_copied_and_still_belong_to_the_caller():
    weight = normal(300, 300)
    model = Function(lambda x, w: (x + 1, (x + 1).clone(), x, x[10:], w, w * 2), weight)
    x = torch.as_tensor(normal(300, 300, seed=1)).clone()
    runner = shark.SharkRunner(model, (x,))
    expected = [each.detach().numpy().copy() for each in model(x)]
    for given in (x, np.asfortranarray(x.numpy())):
        outputs = runner.forward((given,))
        assert not outputs[0].flags.owndata
        for place, output in enumerate(outputs):
            np.testing.assert_array_equal(output, expected[place])
            output[...] = -1
    kept = runner.forward((x,))
    runner.forward((x * 0,))
    del runner
    np.testing.assert_array_equal(np.concatenate(kept), np.concatenate(expected))
