"""Attention in one pass over the keys, with a running softmax, so that the scores never reach memory."""

from dataclasses import dataclass

from shark.graph.expr import Expr, Op, Reduce, find
from shark.graph.sizes import example
from shark.kernels.forms import Attention
from shark.kernels.triton.builder import ACROSS, DOWN, Block, Builder, blocks
from shark.kernels.triton.kernel import TritonKernel
from shark.kernels.triton.settings import MAX_HEAD, Settings, side_for


@dataclass(frozen=True)
class Softmax:
    """Weights that are `powers`, which is exp(logits - shift), times what is the same along a row."""

    logits: Expr
    shift: Expr  # any function of the row's maximum
    powers: Expr

    @staticmethod
    def of(form: Attention) -> "Softmax | None":
        key, weights = form.mix.dot.over, form.mix.dot.lhs
        powers = weights
        while isinstance(powers, Op) and powers.name in ("arith.mulf", "arith.divf"):
            varying = [side for side in powers.arguments if key in side.variables]
            if len(varying) != 1 or (powers.name == "arith.divf" and varying[0] is not powers.arguments[0]):
                return None
            powers = varying[0]
        match powers:
            case Op(name="math.exp", arguments=(Op(name="arith.subf", arguments=(logits, shift)),)):
                maximum, total = Reduce("f32", "arith.maximumf", key, logits), Reduce("f32", "arith.addf", key, powers)
                is_shifted = key not in shift.variables and find(Reduce, shift) == [maximum]
                if is_shifted and set(find(Reduce, weights)) <= {maximum, total}:
                    return Softmax(logits, shift, powers)
        return None


def fits_one_kernel(form: Attention) -> bool:
    return Softmax.of(form) is not None and max(example(form.scores.over.size), example(form.mix.n.size)) <= MAX_HEAD


def attention_kernel(form: Attention, settings: Settings, mix_precision: str) -> TritonKernel:
    """`settings` are the first matmul's: M queries for a work group, and N keys for a step."""
    mix, softmax = form.mix, Softmax.of(form)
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
        logits = builder.evaluate(step, softmax.logits)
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
    tile.values[Reduce("f32", "arith.maximumf", key, softmax.logits)] = "maximum"
    builder.line(f"moved = tl.exp({_finite_shift('maximum')} - {builder.evaluate(tile, softmax.shift)})")
    tile.values[Reduce("f32", "arith.addf", key, softmax.powers)] = builder.define("total * moved")
    # The weights are linear in the powers, so their other factors can be applied to the sums.
    tile.values[softmax.powers] = builder.define("sums * moved")
    tile.values[mix.dot] = builder.evaluate(tile, mix.dot.lhs)
    builder.store(tile, mix.value, mix.output, mix.destination, (mix.m, mix.n))
    return builder.finish("attention", settings.warps, settings.stages)


def _finite_shift(maximum: str) -> str:
    """Until a key that is not masked comes, the maximum is minus infinity, and cannot be subtracted."""
    return f"tl.where({maximum} == float('-inf'), 0.0, {maximum})"
