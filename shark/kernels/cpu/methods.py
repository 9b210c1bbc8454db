"""Which number format and which algorithm an op gets, given its entry. `notes` receives what had to change."""

from shark.annotate.assign import Choice
from shark.graph.sizes import example
from shark.kernels.cpu.dots import has_instruction
from shark.kernels.cpu.packing import DEFAULT_MAX_KEYS, Operand
from shark.kernels.cpu.winograd import Convolution, Winograd
from shark.kernels.forms import Contraction
from shark.runtime.formats import F32, FORMATS, MAX_DEPTH, Format
from shark.targets import CpuTarget


def has_narrow_depth(operand: Operand) -> bool:
    """Whether a matmul's K is fixed, and short enough for scratch memory. Attention has limits of its own."""
    longest = MAX_DEPTH if operand.as_matrices() else DEFAULT_MAX_KEYS
    return isinstance(operand.k.size, int) and operand.k.size <= longest


def format_for(
    choice: Choice | None, operand: Operand, target: CpuTarget, notes: list[str], may_narrow: bool
) -> Format:
    format, is_weight = FORMATS[(choice and choice.entry.precision) or "f32"], bool(operand.as_matrices())
    if format is not F32 and not may_narrow:
        notes.append(f"f32, since K is dynamic or too long for {format.name}")
        return F32
    if format.name == "int8" and not is_weight:
        notes.append("int16, since int8 is for weights")
        format = FORMATS["int16"]
    if not has_instruction(format, target):
        notes.append(f"{target.arch} has no {format.name} instruction, so it is slower than f32")
    return format


def own_format(form: Contraction, operand: Operand, target: CpuTarget) -> Format:
    """Where both operands are bf16 already, that format loses nothing. One row gains even with no instruction."""
    is_bf16 = form.lhs.tensor.is_bf16 and form.rhs.tensor.is_bf16 and operand.as_matrices()
    is_faster = has_instruction(FORMATS["bf16"], target) or form.m.size == 1
    return FORMATS["bf16"] if is_bf16 and is_faster and example(operand.k.size) <= MAX_DEPTH else F32


def winograd_for(choice: Choice | None, form: Contraction, format: Format, notes: list[str]) -> Winograd | None:
    convolution = Convolution.of(form)
    tile: int | None = choice.entry.winograd if choice else None
    if convolution is None:
        notes += ["direct, since Winograd needs a 3x3 window with stride 1"] * bool(tile)
        return None
    if tile is None:  # The transforms amplify rounding, which the coarser formats cannot afford.
        tile = convolution.best_tile() if format.name in ("f32", "int16") else 0
    notes += [f"Winograd {tile}x{tile}"] * bool(tile)
    return Winograd(convolution, tile) if tile else None
