"""Storing convolutions' results channels last, and keeping that order from layer to layer.

Kernels address a tensor only by flat offsets, so a new order is a substitution in its writer and its readers.
"""

from collections.abc import Collection, Mapping

from shark.graph.expr import Dot, Expr, Gather, Load, Tensor, find, indices_in, load, replace, substitute, tensors_read
from shark.graph.index import Index, Var, digits_of, unravel, weighted_sum
from shark.graph.sizes import Size
from shark.kernels.forms import Contraction, RowProgram, form_of

Digits = list[tuple[Size, Size]]  # each digit's size and its stride in the old order, outermost first in the new


def channels_last(
    kernels: Mapping[Tensor, Expr], fixed: Collection[Tensor], convolutions: Collection[int]
) -> dict[Tensor, Expr]:
    """`fixed` are the tensors whose order something other than `kernels` relies on."""
    kernels, reordered = dict(kernels), set[Tensor]()
    readers: dict[Tensor, list[Tensor]] = {}
    for reader, value in kernels.items():
        for tensor in tensors_read(value):
            readers.setdefault(tensor, []).append(reader)
    for tensor in list(kernels):
        digits = None if tensor in fixed else _better_order(tensor, kernels[tensor], reordered, convolutions)
        if not digits:
            continue
        old_position = weighted_sum(
            zip(unravel(tensor.position.index, (size for size, _ in digits)), (s for _, s in digits), strict=True)
        )
        changed = {reader: _reading(kernels[reader], tensor, digits) for reader in readers.get(tensor, ())}
        changed[tensor] = substitute(kernels[tensor], {tensor.position: old_position})
        valid = {each: value for each, value in changed.items() if value and form_of(each, value)}
        if len(valid) == len(changed):
            kernels |= valid
            reordered.add(tensor)
    return kernels


def _better_order(
    tensor: Tensor, value: Expr, reordered: Collection[Tensor], convolutions: Collection[int]
) -> Digits | None:
    """The digits of the tensor's position, with those that vectors should run along moved to the end."""
    dots: list[Dot] = find(Dot, value)
    sources = [node for node in find(Load | Gather, value) if node.tensor in reordered]
    if not (sources or any(dot.serial in convolutions for dot in dots)):
        return None
    form, digits = form_of(tensor, value), digits_of(tensor.position, indices_in(value))
    if digits is None:
        return None
    variables = [Var(f"d{number}", size) for number, (size, _) in enumerate(digits)]
    in_digits = {tensor.position: weighted_sum((var.index, s) for var, (_, s) in zip(variables, digits, strict=True))}
    if isinstance(form, Contraction):
        lhs, rhs = (substitute(side, in_digits).variables for side in dots[0].operands[:: -1 if form.transposed else 1])
        is_inner = [(var in rhs, var in rhs and var not in lhs) for var in variables]
    elif isinstance(form, RowProgram) and not form.reduces_rows:
        is_inner = [(sources[0].offset.substitute(in_digits).stride(var) == 1, False) for var in variables]
    else:
        return None
    ordered = [digit for _, digit in sorted(zip(is_inner, digits, strict=True), key=lambda pair: pair[0])]
    return ordered if ordered != digits else None


def _reading(value: Expr, tensor: Tensor, digits: Digits) -> Expr | None:
    """`value` with its accesses to `tensor` in the new order, if they can be expressed."""

    def moved(offset: Index) -> Index:
        total = Index.of(0)
        for size, stride in digits:
            total = total * size + offset.digit(stride, size)
        return total

    accesses: dict[Expr, Expr] = {}
    for node in find(Load | Gather, value):
        if node.tensor is tensor and isinstance(node, Load):
            accesses[node] = load(tensor, moved(node.offset))
        elif node.tensor is tensor:
            coordinates = [Var(f"g{number}", size) for number, (size, _) in enumerate(node.axes)]
            offset = moved(
                node.offset + weighted_sum((var.index, s) for var, (_, s) in zip(coordinates, node.axes, strict=True))
            )
            axes = tuple((var.size, stride) for var in coordinates if (stride := offset.stride(var)) is not None)
            if len(axes) < len(coordinates) or tensor in tensors_read(*node.coordinates):
                return None
            origin = offset.substitute(dict.fromkeys(coordinates, Index.of(0)))
            accesses[node] = Gather(node.dtype, tensor, origin, node.coordinates, axes)
    return replace(value, accesses)
