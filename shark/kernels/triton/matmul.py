"""Contractions with their epilogues."""

import contextlib
import itertools
from collections.abc import Sequence

from shark.graph.expr import substitute
from shark.graph.index import Var
from shark.graph.sizes import example
from shark.kernels.forms import Contraction
from shark.kernels.triton.builder import ACROSS, DOWN, Block, Builder, blocks, choice
from shark.kernels.triton.kernel import TritonKernel
from shark.kernels.triton.settings import Settings


def matmul_kernel(forms: Sequence[Contraction], settings: Settings) -> TritonKernel:
    """`forms` share their left operand, and lie side by side along N.

    They share one loop too, because Triton would give each loop shared memory of its own.
    """
    builder, first, precision = Builder({form.output: form.value for form in forms}), forms[0], settings.precision
    widths = [example(form.n.size) for form in forms]
    *starts, count = itertools.accumulate((blocks(form.n, settings.n) for form in forms), initial=0)
    batch, row, column = builder.work_group(example(first.batch.size), blocks(first.m, settings.m), count)
    tests = [builder.define(f"{column} < {end}", "is_before") for end in starts[1:]]
    m, n, k = first.m, Var("n", max(widths)), first.dot.over
    rows = builder.span(Block().at(first.batch, batch), m, f"{row} * {settings.m}", settings.m, DOWN)
    columns = builder.places(f"({column} - {choice(tests, starts)}) * {settings.n}", settings.n, ACROSS)
    is_ragged = any(width % settings.n for width in widths)
    mask = builder.define(f"{columns} < {choice(tests, widths)}", "mask") if is_ragged else None
    tile, weights = rows.at(n, columns, mask), [substitute(form.rhs, {form.n: n.index}) for form in forms]
    sums = builder.define(f"tl.zeros(({settings.m}, {settings.n}), tl.float32)", "sums")
    with builder.loop(k, settings.k) as start:
        lhs = builder.operand(builder.span(tile, k, start, settings.k, ACROSS), [first.lhs], (m, k), precision)
        rhs = builder.operand(builder.span(tile, k, start, settings.k, DOWN), weights, (k, n), precision, tests)
        builder.line(f"{sums} = {builder.dot(lhs, rhs, sums, precision)}")
    branches = [f"{'elif' if place else 'if'} {test}" for place, test in enumerate(tests)]
    for form, branch in zip(forms, [*branches, "else"], strict=True):
        with builder.inside(branch) if tests else contextlib.nullcontext():
            own = rows.at(form.n, columns, mask)
            own.values[form.dot] = sums
            builder.store(own, form.value, form.output, form.destination, (m, form.n))
    return builder.finish("matmul", settings.warps, settings.stages)
