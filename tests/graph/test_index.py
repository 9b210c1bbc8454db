import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shark.graph.index import Var, digits_of, ravel, unravel


@st.composite
def shapes_of(draw, size):
    shape = []
    while size > 1:
        shape.append(draw(st.sampled_from([d for d in range(2, size + 1) if size % d == 0])))
        size //= shape[-1]
    return shape or [1]


@settings(max_examples=300)
@given(st.data(), st.sampled_from([12, 36, 60, 64, 210]))
def test_chains_of_views_address_what_numpy_does(data, size):
    array = np.arange(size)
    offset = Var("p", size).index
    for _ in range(data.draw(st.integers(1, 4))):
        shape = data.draw(shapes_of(array.size))
        order = data.draw(st.permutations(range(len(shape))))
        start, step = data.draw(st.sampled_from([(0, 1), (0, 1), (0, 2), (shape[0] // 2, 1), (shape[0] - 1, -1)]))
        before, array = Var("p", array.size), array.reshape(shape)[start::step].transpose(order)
        inside = dict(zip(order, unravel(Var("p", array.size).index, array.shape), strict=True))
        inside[0] = inside[0] * step + start
        offset = offset.substitute({before: ravel([inside[axis] for axis in range(len(shape))], shape)})
    computed = offset.evaluate({Var("p", array.size): np.arange(array.size)})
    np.testing.assert_array_equal(computed, array.ravel())
    assert offset.lower <= array.min() and array.max() <= offset.upper


def test_a_reshape_and_its_inverse_cancel():
    position = Var("p", 2 * 12 * 32).index
    assert ravel(unravel(position, [2, 12, 32]), [2, 12, 32]) is position


def test_a_transpose_becomes_strides():
    position, row, column = Var("p", 12), Var("row", 4), Var("column", 3)
    transposed = ravel(unravel(position.index, [4, 3])[::-1], [3, 4])
    assert digits_of(position, [transposed]) == [(4, 3), (3, 1)]
    strided = transposed.substitute({position: row.index * 3 + column.index})
    assert (strided.stride(row), strided.stride(column)) == (1, 4)
