"""Contractions with their epilogues."""

import contextlib
from collections.abc import Sequence

from shark.graph.sizes import example
from shark.kernels.forms import Contraction
from shark.kernels.triton.builder import ACROSS, DOWN, Block, Builder, blocks
from shark.kernels.triton.kernel import TritonKernel
from shark.kernels.triton.settings import Settings


def matmul_kernel(forms: Sequence[Contraction], settings: Settings) -> TritonKernel:
    """`forms` share their left operand, and lie side by side along N."""
    builder, first = Builder({form.output: form.value for form in forms}), forms[0]
    counts = [blocks(form.n, settings.n) for form in forms]
    batch, row, column = builder.work_group(example(first.batch.size), blocks(first.m, settings.m), sum(counts))
    rows = builder.span(Block().at(first.batch, batch), first.m, f"{row} * {settings.m}", settings.m, DOWN)
    for place, form in enumerate(forms):
        before = sum(counts[:place])
        branch = builder.inside(f"{'elif' if place else 'if'} {column} < {before + counts[place]}")
        with branch if len(forms) > 1 else contextlib.nullcontext():
            tile = builder.span(rows, form.n, f"({column} - {before}) * {settings.n}", settings.n, ACROSS)
            tile.values[form.dot] = _multiply(builder, tile, form, settings)
            builder.store(tile, form.value, form.output, form.destination, (form.m, form.n))
    return builder.finish("matmul", settings.warps, settings.stages)


def _multiply(builder: Builder, tile: Block, form: Contraction, settings: Settings) -> str:
    k, precision = form.dot.over, settings.precision
    sums = builder.define(f"tl.zeros(({settings.m}, {settings.n}), tl.float32)", "sums")
    with builder.loop(k, settings.k) as start:
        lhs = builder.operand(builder.span(tile, k, start, settings.k, ACROSS), form.lhs, (form.m, k), precision)
        rhs = builder.operand(builder.span(tile, k, start, settings.k, DOWN), form.rhs, (k, form.n), precision)
        builder.line(f"{sums} = {builder.dot(lhs, rhs, sums, precision)}")
    return sums
