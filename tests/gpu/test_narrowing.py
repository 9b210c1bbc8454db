"""f32 operands become f16 only where an entry asks, and an overflow never passes for an answer."""

import dataclasses

import numpy as np
import pytest
import torch
from gpu.simulated import SimulatedCuda
from support import Function, assert_close, gpu_entry, normal

import shark
from shark.graph.read import read_graph
from shark.iree_utils import parse
from shark.kernels import gpu_plan
from shark.kernels.gpu.narrowing import narrow_entries
from shark.targets import TARGETS
from shark.verify import relative_error

ENTRY = gpu_entry("GPU_TENSORCORE", [16, 32, 16], [32, 1, 1], match={"k": 32})
X, WEIGHT = normal(16, 32), normal(32, 32)


def with_value(array, value):
    changed = array.copy()
    changed[3, 5] = value
    return changed


def test_only_the_entry_that_asks_is_narrowed(write_config):
    weights = [normal(32, n) for n in (32, 64, 96, 128)]
    model = Function(lambda x, *weights: [x @ weight for weight in weights], *weights)
    pipelines = {32: "GPU_TENSORCORE", 64: "GPU", 96: "SPIRVCooperativeMatrixVectorize"}
    config = write_config(*({**ENTRY, "pipeline": name, "match": {"n": n}} for n, name in pipelines.items()))
    cuda = SimulatedCuda(model, (X,), config)
    assert [row.shape for row in cuda.runner.dispatches if row.narrowed] == ["16x32x32"]
    narrowed, *others = map(relative_error, cuda.forward((X,)), (X.astype(np.float64) @ each for each in weights))
    assert 1e-5 < narrowed < 1e-3
    assert max(others) < 1e-6


def default_entries(m, n, k, device="cuda", arch="sm_80"):
    a, b, c = (f"tensor<{rows}x{columns}xf32>" for rows, columns in ((m, k), (k, n), (m, n)))
    module = parse(f"""func.func @main(%a: {a}, %b: {b}, %c: {c}) -> {c} {{
        %0 = linalg.matmul ins(%a, %b : {a}, {b}) outs(%c : {c}) -> {c}
        return %0 : {c} }}""")
    return narrow_entries(read_graph(module).matmuls[0], TARGETS[device][arch])


def test_default_entries_come_most_accurate_first(write_config):
    errors = {}
    for entry in default_entries(16, 32, 32):
        cuda = SimulatedCuda(Function(torch.matmul, WEIGHT), (X,), write_config(entry.model_dump(exclude_none=True)))
        (precision,) = (row.precision for row in cuda.runner.dispatches if row.narrowed)
        errors[precision] = relative_error(cuda.forward((X,))[0], X @ WEIGHT)
    assert list(errors) == ["f16", "bf16"]
    assert 1e-5 < errors["f16"] < 1e-3 < errors["bf16"] < 8e-3


def test_default_entries_need_tensor_cores_and_whole_instructions():
    assert [entry.precision for entry in default_entries(512, 384, 384, "vulkan", "ampere")] == ["f16"]
    assert not default_entries(512, 384, 384, "vulkan", "llvmpipe")
    assert not default_entries(1, 384, 384)


def test_overflow_is_nan_on_tensor_cores(write_config):
    cuda = SimulatedCuda(Function(lambda x, weight: (x @ weight).relu(), WEIGHT), (X,), write_config(ENTRY))
    assert np.isfinite(cuda.forward((with_value(X, 65519),))[0]).all()
    (result,) = cuda.forward((with_value(X, -65520),))
    assert np.isnan(result[3]).all()
    assert np.isfinite(np.delete(result, 3, axis=0)).all()


@pytest.fixture
def narrowed(monkeypatch, write_config):
    """Builds with the narrowing rewrite on any Vulkan device, whether or not it has cooperative matrices."""
    schedule_for = gpu_plan.schedule_for
    monkeypatch.setattr(
        gpu_plan, "schedule_for", lambda *given: dataclasses.replace(schedule_for(*given), operand_type="f16")
    )

    def build(after, weight=WEIGHT, verify=True):
        model = Function(lambda x, weight: after(x @ weight), weight)
        return shark.SharkRunner(model, (X,), "vulkan", write_config(ENTRY), verify=verify)

    return build


@pytest.mark.vulkan
@pytest.mark.parametrize(
    "after",
    [
        pytest.param(torch.tanh, id="tanh"),
        pytest.param(torch.sigmoid, id="sigmoid"),
        pytest.param(torch.erf, id="erf"),
        pytest.param(torch.relu, id="relu"),
        pytest.param(lambda y: y.softmax(-1), id="softmax"),
        pytest.param(lambda y: torch.exp(-y * y), id="exp"),
    ],
)
def test_overflow_becomes_nan(narrowed, after):
    runner = narrowed(after)
    assert runner.relative_error > 1e-5
    result = runner.forward((with_value(X, 1e5),))
    assert np.isnan(result[3]).all()
    assert np.isfinite(np.delete(result, 3, axis=0)).all()


@pytest.mark.vulkan
@pytest.mark.parametrize(
    "after",
    [
        pytest.param(lambda y: y > 20, id="comparison"),
        pytest.param(lambda y: y.argmax(0), id="argmax"),
        pytest.param(lambda y: torch.where(y > 0, y, 0), id="where"),
        pytest.param(lambda y: y.amax(-1), id="amax"),
        pytest.param(torch.nan_to_num, id="nan_to_num"),
    ],
)
def test_overflow_raises_where_the_model_could_hide_a_nan(narrowed, after):
    runner = narrowed(after)
    with pytest.raises(shark.InputError, match="65,504"):
        runner.forward((with_value(X, 1e5),))
    assert_close(runner.forward((X,)), after(torch.tensor(X @ WEIGHT)), 1e-3)


@pytest.mark.vulkan
def test_overflow_in_a_gate_is_not_hidden_by_another_narrowed_matmul(narrowed, write_config):
    model = Function(lambda x, y, weight: torch.where(x @ weight > 0, 0, y @ weight), WEIGHT)
    runner = shark.SharkRunner(model, (X, X), "vulkan", write_config(ENTRY), verify=False)
    with pytest.raises(shark.InputError, match="65,504"):
        runner.forward((with_value(X, 1e5), X))


@pytest.mark.vulkan
def test_a_weight_that_overflows_raises_on_every_call(narrowed):
    runner = narrowed(lambda y: y.argmax(-1), with_value(WEIGHT, 1e5), verify=False)
    for _ in range(2):
        with pytest.raises(shark.InputError, match="65,504"):
            runner.forward((X,))
