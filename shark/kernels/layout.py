"""Storing convolutions' results channels last, and keeping that order from layer to layer.

Kernels address a tensor only by flat offsets, so a new order is a substitution in its writer and its readers.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import dropwhile, takewhile

from shark.graph.expr import (
    Dot,
    Expr,
    Gather,
    Load,
    Position,
    Reduce,
    Tensor,
    find,
    indices_in,
    load,
    replace,
    substitute,
    tensors_read,
)
from shark.graph.index import Digit, Index, Var, digits_of, unravel, weighted_sum
from shark.graph.sizes import Size, divides, quotient, typical
from shark.kernels.forms import Contraction, RowProgram, form_of

_MIN_CHANNELS = 8
_MIN_FILTERS = 32  # that pay for a copy of the image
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
        if tensor in fixed:
            continue
        own_readers = readers.get(tensor, [])
        is_image = any(dot.serial in convolutions for dot in find(Dot, kernels[tensor])) or _becomes_an_image(
            tensor, kernels, own_readers
        )
        digits = _better_order(tensor, kernels[tensor], reordered, is_image) or _order_for_readers(
            tensor, kernels, own_readers, convolutions
        )
        if not digits:
            continue
        changed = {reader: _reading(kernels[reader], tensor, digits) for reader in own_readers}
        changed[tensor] = substitute(kernels[tensor], {tensor.position: _old_position(tensor, digits)})
        valid = {each: value for each, value in changed.items() if value and form_of(each, value)}
        if len(valid) == len(changed):
            kernels |= valid
            reordered.add(tensor)
    return kernels


def with_reordered_image(form: Contraction, value: Expr) -> tuple[Tensor, Expr, Expr] | None:
    """For a convolution whose image had to keep its channels first: a copy, its expression, and `value` reading it."""
    image, digits = form.lhs.tensor, _image_order(form)
    moved = _reading(value, image, digits) if digits and typical(form.n.size) >= _MIN_FILTERS else None
    if not (digits and moved) or any(node.tensor is image for node in find(Gather, moved)):
        return None
    copy = Tensor(image.size, image.dtype, is_bf16=image.is_bf16)
    reads: dict[Expr, Expr] = {node: load(copy, node.offset) for node in find(Load, moved) if node.tensor is image}
    return copy, load(image, _old_position(image, digits)), replace(moved, reads)


def _old_position(tensor: Tensor, digits: Digits) -> Index:
    places = unravel(tensor.position.index, (size for size, _ in digits))
    return weighted_sum(zip(places, (stride for _, stride in digits), strict=True))


def _becomes_an_image(tensor: Tensor, kernels: Mapping[Tensor, Expr], readers: list[Tensor]) -> bool:
    """Whether the model puts a matmul's channels first for a padding or a window, and not for another matmul."""
    if not find(Dot, kernels[tensor]) or any(find(Dot, kernels[reader]) for reader in readers):
        return False
    form = form_of(tensor, kernels[tensor])
    return isinstance(form, Contraction) and form.is_stored_by_columns


def _better_order(tensor: Tensor, value: Expr, reordered: Collection[Tensor], is_image: bool) -> Digits | None:
    """The digits of the tensor's position, with those that vectors should run along moved to the end."""
    dots: list[Dot] = find(Dot, value)
    sources = [node for node in find(Load | Gather, value) if node.tensor in reordered]
    if not (sources or is_image):
        return None
    form, digits = form_of(tensor, value), digits_of(tensor.position, _innermost(indices_in(value), tensor.position))
    if digits is None:
        return None
    variables = [Var(f"d{number}", size) for number, (size, _) in enumerate(digits)]
    in_digits = {tensor.position: weighted_sum((var.index, s) for var, (_, s) in zip(variables, digits, strict=True))}
    if isinstance(form, Contraction):
        lhs, rhs = (substitute(side, in_digits).variables for side in dots[0].operands[:: -1 if form.transposed else 1])
        # After a pixel shuffle, the weights' later digits are places in the image, and stay among those.
        channels = set(takewhile(rhs.__contains__, dropwhile(lambda var: var not in rhs, variables)))
        is_inner = [(var in channels, var in channels and var not in lhs) for var in variables]
    elif isinstance(form, RowProgram) and not form.reduces_rows:
        offset = _whole_offset(sources[0]).substitute(in_digits)
        is_inner = [(offset.stride(var) == 1, False) for var in variables]
    else:
        return None
    ordered = [digit for _, digit in sorted(zip(is_inner, digits, strict=True), key=lambda pair: pair[0])]
    return ordered if ordered != digits else None


def _innermost(indices: Iterable[Index], position: Var) -> Iterator[Index]:
    """The digits of `position` itself, also from inside others, such as those of a cropped pixel shuffle."""
    for index in indices:
        for atom, _ in index.terms:
            if isinstance(atom, Digit):
                yield from (
                    [Index(((atom, 1),), 0)] if atom.base is position.index else _innermost([atom.base], position)
                )


def _whole_offset(access: Load | Gather) -> Index:
    """With the coordinates that do not come from data."""
    pairs = zip(access.coordinates, access.axes, strict=True) if isinstance(access, Gather) else ()
    return access.offset + weighted_sum((each.value, axis[1]) for each, axis in pairs if isinstance(each, Position))


def _order_for_readers(
    tensor: Tensor, kernels: Mapping[Tensor, Expr], readers: list[Tensor], convolutions: Collection[int]
) -> Digits | None:
    """An elementwise kernel, such as a padding, can put the channels last for the first convolution."""
    if len(readers) != 1 or find(Dot | Reduce, kernels[tensor]):
        return None
    form = form_of(readers[0], kernels[readers[0]])
    if not (isinstance(form, Contraction) and form.dot.serial in convolutions and form.lhs.tensor is tensor):
        return None
    return _image_order(form)


def _image_order(form: Contraction) -> Digits | None:
    """The order that puts last the channels of a convolution's image, or those of each group, unless they are."""
    tensor, digits = form.lhs.tensor, digits_of(form.dot.over, [form.lhs.offset]) or []
    if len(digits) < 2:
        return None
    (channels, step), origin = digits[0], dict.fromkeys(form.lhs.variables, Index.of(0))
    first, second = (form.lhs.offset.substitute({**origin, form.dot.over: Index.of(k)}) for k in (0, step))
    plane = (second - first).constant
    within_plane = form.lhs.offset.substitute({**origin, form.m: Index.of(1)}) - first
    if not (isinstance(channels, int) and isinstance(plane, int) and isinstance(within_plane.constant, int)):
        return None
    # Where channels are last already, the outermost digit of K is the window's, and places are far apart.
    if (
        plane <= 0
        or channels < _MIN_CHANNELS
        or not 0 < within_plane.constant < _MIN_CHANNELS
        or not divides(channels * plane, tensor.size)
    ):
        return None
    return [(quotient(tensor.size, channels * plane), channels * plane), (plane, 1), (channels, plane)]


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
