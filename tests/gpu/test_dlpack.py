"""Calls on tensors that are on the device already. Without a GPU, the CPU's memory stands in for its own."""

from unittest import mock

import pytest
import torch
from support import Function, assert_close, normal

import shark
from shark.runtime import dlpack
from shark.runtime.transfers import Transfers


def function(x, ids, total, table):
    total += x.sum(0)
    return {"found": table[ids] + x, "is_positive": x > 0, "half": x.bfloat16(), "count": ids.sum()}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("This PyTorch has no CUDA.")
    return request.param


@pytest.fixture(scope="module")
def model():
    return Function(function, normal(7, 5))


@pytest.fixture(scope="module")
def runner(model, device):
    with mock.patch("shark.runtime.session.Transfers", lambda opened, *_, **__: Transfers(opened, is_host=False)):
        return shark.SharkRunner(model, inputs_on("cpu"), device)


@pytest.fixture(autouse=True)
def cpu_as_a_gpu(monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(dlpack, "are_on", lambda *_: True)


def inputs_on(device):
    """The first is transposed, and starts at an odd address."""
    x = torch.tensor(normal(16), device=device)[1:].view(5, 3).T
    return x, torch.tensor([6, 0, 2], device=device), torch.ones(5, device=device)


def test_only_the_index_checks_reach_the_host(model, runner, device):
    ours, theirs = inputs_on(device), inputs_on("cpu")
    with (
        mock.patch.object(Transfers, "upload", side_effect=AssertionError),
        mock.patch.object(Transfers, "download", autospec=True, side_effect=Transfers.download) as download,
    ):
        outputs = runner(*ours)
        runner(ours[0] * 2, ours[1], ours[2].clone())  # The first call's outputs must outlive this one.
    assert {call.args[2] for call in download.call_args_list} == {
        check.spec for check in runner.executable.signature.index_checks
    }
    for name, expected in model(*theirs).items():
        assert outputs[name].device.type == device
        torch.testing.assert_close(outputs[name].cpu(), expected.detach())
    assert_close(ours[2].cpu(), theirs[2])


def test_bad_inputs_are_refused_as_on_the_host(runner, device):
    x, ids, total = inputs_on(device)
    with pytest.raises(shark.InputError, match=r"expected float32\[3, 5\], got float64\[3, 5\]"):
        runner(x.double(), ids, total)
    with pytest.raises(shark.InputError, match="Index 7 is out of range"):
        runner(x, ids + 1, total)
    with pytest.raises(shark.InputError, match="shares memory"):
        runner(x, ids, x[1])
    assert (total == 1).all()
