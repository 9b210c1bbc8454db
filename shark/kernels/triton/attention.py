"""Attention in one pass over the keys, with a running softmax, so that the scores never reach memory."""

from shark.graph.sizes import example
from shark.kernels.forms import Attention
from shark.kernels.softmax import softmax_of
from shark.kernels.triton.builder import ACROSS, DOWN, Block, Builder, blocks
from shark.kernels.triton.kernel import TritonKernel
from shark.kernels.triton.settings import MAX_HEAD, Settings, side_for


def fits_one_kernel(form: Attention) -> bool:
    head = max(example(form.scores.over.size), example(form.mix.n.size))
    return head <= MAX_HEAD and softmax_of(form.mix.dot.lhs, form.mix.dot.over) is not None


def attention_kernel(form: Attention, settings: Settings, mix_precision: str) -> TritonKernel:
    """`settings` are the first matmul's: M queries for a work group, and N keys for a step."""
    mix, softmax = form.mix, softmax_of(form.mix.dot.lhs, form.mix.dot.over)
    assert softmax
    key, depth, width = mix.dot.over, form.scores.over, side_for(mix.n.size)
    builder, precision = Builder({mix.output: mix.value}), settings.precision
    batch, row = builder.work_group(example(mix.batch.size), blocks(mix.m, settings.m))
    rows = builder.span(Block().at(mix.batch, batch), mix.m, f"{row} * {settings.m}", settings.m, DOWN)
    tile = builder.span(rows, mix.n, "0", width, ACROSS)
    queries = builder.operand(
        builder.span(rows, depth, "0", settings.k, ACROSS), [form.scores.lhs], (mix.m, depth), precision
    )
    builder.line(f"maximum = tl.full(({settings.m}, 1), float('-inf'), tl.float32)")
    builder.line(f"total = tl.zeros(({settings.m}, 1), tl.float32)")
    builder.line(f"sums = tl.zeros(({settings.m}, {width}), tl.float32)")
    with builder.loop(key, settings.n) as start:
        step = builder.span(rows, key, start, settings.n, ACROSS)
        keys = builder.operand(
            builder.span(step, depth, "0", settings.k, DOWN), [form.scores.rhs], (depth, key), precision
        )
        step.values[form.scores] = builder.define(builder.dot(queries, keys, "None", precision))
        logits = builder.evaluate(step, softmax.argument)
        if mask := step.masks.get(key):
            logits = builder.define(f"tl.where({mask}, {logits}, float('-inf'))")
        # This maximum may skip a NaN, which still reaches the sums through its power.
        builder.line(f"raised = tl.maximum(maximum, tl.max({logits}, 1, keep_dims=True))")
        builder.line(f"shift = {_finite_shift('raised')}")
        builder.line(f"powers = tl.exp({logits} - shift)")
        builder.line("decay = tl.exp(maximum - shift)")
        builder.line("total = total * decay + tl.sum(powers, 1, keep_dims=True)")
        builder.line("maximum = raised")
        values = builder.operand(
            builder.span(tile, key, start, settings.n, DOWN), [mix.rhs], (key, mix.n), mix_precision
        )
        powers = builder.narrowed("powers", mix_precision)  # They are at most 1, so they cannot overflow.
        builder.line(f"sums = {builder.dot(powers, values, 'sums * decay', mix_precision)}")
    # Moving to the model's own shift gives a fully masked row what the model gives it, be that zeros or NaN.
    tile.values[softmax.largest] = "maximum"
    builder.line(f"moved = tl.exp({_finite_shift('maximum')} - {builder.evaluate(tile, softmax.shift)})")
    tile.values[softmax.total] = builder.define("total * moved")
    # Dividing the sums is dividing each weight.
    tile.values[softmax.powers] = builder.define("sums * moved")
    tile.values[mix.dot] = builder.evaluate(tile, mix.dot.lhs)
    builder.store(tile, mix.value, mix.output, mix.destination, (mix.m, mix.n))
    return builder.finish("attention", settings.warps, settings.stages)


def _finite_shift(maximum: str) -> str:
    """Until a key that is not masked comes, the maximum is minus infinity, and cannot be subtracted."""
    return f"tl.where({maximum} == float('-inf'), 0.0, {maximum})"
