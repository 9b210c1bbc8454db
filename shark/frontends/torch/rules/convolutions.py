"""Rules for layers of convolutional networks, in forms that waste no work and leave the channels last."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shark.frontends.torch.rules import Rules, aten, is_static

RULES = Rules()
Sizes = Sequence[int]


@RULES.of(aten.convolution.default)
def _convolution(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Any:
    """torch-mlir transposes one by filling the image with zeros. Here each phase of the stride has its own taps."""
    inputs, outputs, *kernel = weight.shape
    rank = len(kernel)
    is_plain = groups == 1 and set(dilation) == {1} and is_static(*weight.shape) and x.is_floating_point()
    if not (transposed and is_plain and x.dim() == rank + 2 and math.prod(stride) > 1):
        return NotImplemented
    stride, padding, extra = (list(sizes) * (rank // len(sizes)) for sizes in (stride, padding, output_padding))
    taps = [-(-size // step) for size, step in zip(kernel, stride, strict=True)]
    for axis, (size, step) in enumerate(zip(kernel, stride, strict=True)):
        if size % step:
            weight = torch.nn.functional.pad(weight, [0, 0] * (rank - 1 - axis) + [0, -size % step])
    tap_axes, phase_axes = (range(first, 2 + 2 * rank, 2) for first in (2, 3))
    weight = weight.reshape(inputs, outputs, *(size for pair in zip(taps, stride, strict=True) for size in pair))
    weight = weight.flip(*tap_axes).permute(*phase_axes, 1, 0, *tap_axes).reshape(-1, inputs, *taps)
    # The output padding may reach past the last place that a tap touches.
    beyond = [
        n * step - size + before < more
        for n, step, size, before, more in zip(taps, stride, kernel, padding, extra, strict=True)
    ]
    borders = [count - 1 + is_beyond for count, is_beyond in zip(taps, beyond, strict=True)]
    biases = None if bias is None else bias.expand(math.prod(stride), outputs).reshape(-1)
    phases = aten.convolution(x, weight, biases, [1] * rank, borders, [1] * rank, False, [0] * rank, 1)
    sides = phases.shape[2:]
    order = [axis for number in range(rank) for axis in (2 + rank + number, 1 + number)]
    y = phases.reshape(x.shape[0], *stride, outputs, *sides).permute(0, 1 + rank, *order)
    y = y.reshape(x.shape[0], outputs, *(side * step for side, step in zip(sides, stride, strict=True)))
    for axis in range(rank):
        length = (x.shape[2 + axis] - 1) * stride[axis] - 2 * padding[axis] + kernel[axis] + extra[axis]
        y = y.narrow(2 + axis, padding[axis] + beyond[axis] * stride[axis], length)
    return y.contiguous()


@RULES.of(aten.native_group_norm.default)
def _group_norm(
    x: Any, weight: Any, bias: Any, images: int, channels: int, plane: int, groups: int, epsilon: float
) -> Any:
    """Means are taken for each channel first, which suits any order in memory."""
    if x.dtype != torch.float32 or x.dim() < 3:
        return NotImplemented
    sides, ones = list(range(2, x.dim())), [1] * (x.dim() - 2)

    def group_mean(values: Any) -> Any:
        return values.mean(sides).reshape(images, groups, channels // groups).mean(-1)

    def for_channels(values: Any) -> Any:
        return values.unsqueeze(-1).expand(-1, -1, channels // groups).reshape(images, channels, *ones)

    mean = group_mean(x)
    scale = (group_mean((x - for_channels(mean)).square()) + epsilon).rsqrt()
    # Centring again, and in another way, keeps the centred image from being stored.
    y = (x + for_channels(-mean)) * for_channels(scale)
    y = y if weight is None else y * weight.reshape(channels, *ones)
    return y if bias is None else y + bias.reshape(channels, *ones), mean, scale


@RULES.of(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
def _repeat_places(x: Any, sizes: Sizes | None, factors: Sequence[float] | None) -> Any:
    """By a power of two, this is a broadcast. torch-mlir takes each place, and the size, through floats."""
    if not factors or not all(factor in (1, 2, 4, 8, 16, 32) for factor in factors):
        return NotImplemented
    pairs = [(side, int(factor)) for side, factor in zip(x.shape[2:], factors, strict=True)]
    spread = x.reshape(*x.shape[:2], *(size for side, _ in pairs for size in (side, 1)))
    spread = spread.expand(*x.shape[:2], *(size for pair in pairs for size in pair))
    return spread.reshape(*x.shape[:2], *map(math.prod, pairs)).contiguous()
