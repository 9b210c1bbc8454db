import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Function, assert_close, cpu_entry, matches_torch, normal, ops
from torch import nn

import shark


@st.composite
def layers(draw, channels, dimensions):
    groups = draw(st.sampled_from([g for g in (1, 1, 1, 2, channels) if channels % g == 0]))
    width = groups * draw(st.integers(1, 1 if groups == channels else 20))
    size, stride, dilation = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2])), draw(st.sampled_from([1, 1, 2]))
    convolution, norm, pool = (getattr(nn, f"{name}{dimensions}d") for name in ("Conv", "BatchNorm", "MaxPool"))
    after = draw(st.sampled_from([nn.ReLU(), norm(width), pool(3, 2, 1), nn.GroupNorm(1, width), nn.Softmax(1)]))
    return width, [
        convolution(channels, width, size, stride, draw(st.integers(size - 1, 2)) * dilation, dilation, groups),
        after,
    ]


@settings(max_examples=4)
@given(st.data(), st.sampled_from([1, 2]))
def test_random_stacks_match_float64(arch, data, dimensions):
    torch.manual_seed(0)
    channels, stack = data.draw(st.integers(1, 6)), []
    x = normal(data.draw(st.integers(1, 2)), channels, *(data.draw(st.integers(5, 14)) for _ in range(dimensions)))
    for _ in range(3):
        channels, more = data.draw(layers(channels, dimensions))
        stack += more
    model = nn.Sequential(*stack).eval()
    actual = shark.SharkRunner(model, (x,), target=arch, verify=False)(x)
    assert_close(actual, model.double()(torch.as_tensor(x).double()).detach(), 2e-5)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (
            nn.Conv2d(3, 24, 3, padding=1),
            nn.Conv2d(24, 24, 3, padding=1),
            nn.Conv2d(24, 24, 1),
        )
        self.norm = nn.BatchNorm2d(24).eval()

    def forward(self, x):
        x = self.first(x).relu()
        return (self.norm(self.third(self.second(x))) + x).relu().mean((2, 3))


def test_a_residual_block_is_fused_and_can_be_tuned(write_config):
    config = write_config(cpu_entry([20, 16, 80], [5, 16, 2], match={"op": "conv", "k": 216}))
    runner = matches_torch(Residual(), normal(2, 3, 9, 7), model_config_path=config)
    assert ops(runner) == ["elementwise", "conv", "elementwise", "conv", "conv", "rows"]
    (row,) = (row for row in runner.dispatches if row.entries)
    # Channels last, a row of the window is one run of 3 x 24.
    assert (row.shape, row.work_group_tile_sizes) == ("126x24x216", (20, 16, 72))


def test_dynamic_sizes():
    model, axes = Residual(), ({0: "batch", 2: "height", 3: "width"},)
    runner = shark.SharkRunner(model, (normal(2, 3, 9, 7),), dynamic_shapes=axes)
    x = torch.as_tensor(normal(3, 3, 4, 21))
    assert_close(runner(x), model(x).detach())


@pytest.mark.parametrize(
    "layer", [keras.layers.Conv2D(20, 3, 2, "same"), keras.layers.DepthwiseConv2D(3, padding="same")]
)
def test_keras_convolutions(layer):
    runner = shark.SharkRunner(keras.Sequential([keras.Input((9, 8, 12)), layer]), (normal(2, 9, 8, 12),))
    assert runner.relative_error < 1e-5 and {row.source for row in runner.dispatches} == {"untuned"}


@settings(max_examples=4)
@given(st.sampled_from([2, 4]), st.integers(8, 40), st.integers(1, 40), st.integers(2, 13), st.integers(2, 13))
def test_winograd_matches_float64_and_is_rebuilt_from_a_saved_file(write_config, tmp_path, tile, channels, width, y, x):
    torch.manual_seed(0)
    model, image = nn.Sequential(nn.Conv2d(channels, width + 1, 3, padding=1), nn.ELU()), normal(2, channels, y, x)
    config = write_config(cpu_entry(match={"op": "conv"}, winograd=tile))
    runner = shark.SharkRunner(model, (image,), "cpu", config, dynamic_shapes=({0: "batch"},))
    assert ops(runner)[1:4] == ["winograd image", "conv", "winograd output"]
    other = normal(3, channels, y, x)
    assert_close(runner(other), model.double()(torch.as_tensor(other).double()).detach(), 3e-6)
    runner.save(tmp_path / "model.shark")
    assert_close(shark.SharkRunner(tmp_path / "model.shark").forward((other,)), runner.forward((other,)), 3e-6)


@pytest.mark.parametrize(("size", "stride", "side"), [(3, 1, 15), (5, 2, 23), (7, 1, 4)])
def test_windows_read_their_padding_in_place(size, stride, side):
    torch.manual_seed(0)
    depthwise = nn.Conv2d(20, 20, size, stride, size // 2, groups=20)
    model = nn.Sequential(nn.Conv2d(2, 20, 1), depthwise, nn.MaxPool2d(3, 1, 1), nn.Conv2d(20, 3, 1))
    image = normal(2, 2, side, side + 6)
    image[1, 0, 2, 3] = np.nan
    assert ops(matches_torch(model, image)) == ["conv", "window", "window", "conv"]


@pytest.mark.parametrize("padding", [(12, 0), (17, 9, 8, 0)])
def test_padding_wider_than_the_window(padding):
    model = Function(lambda x: F.max_pool2d(F.pad(x.permute(0, 3, 1, 2), padding), 3, 1).permute(0, 2, 3, 1))
    assert "window" in ops(matches_torch(model, normal(1, 4, 26, 8)))


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(16, 32, 3), nn.Conv2d(16, 64, (1, 3), 2, groups=2), nn.Conv2d(16, 8, 3, padding=1, groups=2)]
)
def test_an_image_with_its_channels_first_is_reordered_once(layer):
    runner = matches_torch(nn.Sequential(layer, nn.Tanh()), normal(2, 16, 9, 11), dynamic_shapes=({0: "batch"},))
    assert ops(runner)[0] == "elementwise" and ops(runner).count("elementwise") == 1


def test_winograd_keeps_nan_and_infinity_to_the_windows_that_read_them():
    torch.manual_seed(0)
    model, image = nn.Sequential(nn.Conv2d(32, 35, 3, padding=1)), normal(2, 32, 14, 15)
    image[0, 3, 5, 6], image[1, 0, 13, 14], image[1, 7, 0, 4] = np.nan, np.inf, -np.inf
    assert "winograd output" in ops(matches_torch(model, image))


@settings(max_examples=5)
@given(st.data(), st.sampled_from([1, 2]))
def test_transposed_convolutions_compute_no_zeros(data, dimensions):
    def sizes(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(dimensions)]

    torch.manual_seed(0)
    kernel, stride, padding, x = sizes(1, 5), sizes(2, 3), sizes(0, 1), normal(2, 9, *sizes(4, 7))
    layer = getattr(nn, f"ConvTranspose{dimensions}d")(9, 16, kernel, stride, padding, sizes(0, 1))
    runner = matches_torch(nn.Sequential(layer, nn.ReLU()), x, dynamic_shapes=({0: "batch"},))
    (row,) = (row for row in runner.dispatches if row.matmuls)
    assert row.shape.endswith(f"x{9 * np.prod(-(-np.array(kernel) // stride))}")


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down, self.up = nn.Conv2d(3, 12, 1), nn.Conv2d(12, 16, 2, 2), nn.ConvTranspose2d(16, 9, 2, 2)
        self.norm, self.last = nn.GroupNorm(3, 33), nn.Conv2d(33, 5, 3, padding=1)
        nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)

    def forward(self, x):
        x = self.first(x)
        return self.last(self.norm(torch.cat([self.up(self.down(x)), x, x.tanh()], 1) + 30))


@pytest.mark.parametrize("axes", [None, ({0: "batch"},)])
def test_channels_stay_last_through_concatenation_and_group_norm(axes):
    runner = matches_torch(Skips(), normal(2, 3, 6, 10), tolerance=1e-4, dynamic_shapes=axes)
    assert {row.source for row in runner.dispatches} == {"untuned"}
    assert f"{'?' if axes else 120}x33" in [row.shape for row in runner.dispatches]


def test_tokens_that_become_an_image_keep_their_channels_last():
    def mix(x, weight, filters):
        return F.conv2d((x @ weight).mT.reshape(1, 24, 6, 7), filters, padding=1, groups=24).flatten(2).mT

    model = Function(mix, normal(8, 24), normal(24, 1, 3, 3))
    assert ops(matches_torch(model, normal(1, 42, 8))) == ["matmul", "window"]


@pytest.mark.parametrize("factor", [2, 1.5])
def test_nearest_upsampling_with_a_dynamic_height(factor):
    model = nn.Sequential(nn.Upsample(scale_factor=factor), nn.MaxPool2d(3, 1, 1) if factor == 2 else nn.Tanh())
    runner = shark.SharkRunner(model, (normal(2, 3, 6, 4),), dynamic_shapes=({0: "batch", 2: "height"},))
    assert_close(runner(x := torch.as_tensor(normal(3, 3, 9, 4))), model(x))
