"""Runs a generated kernel in Triton's interpreter, which needs a process of its own.

The interpreter is given bounds checks, and what it lacks: libdevice's tanh, and the rounding of TF32 and bf16.
"""

import atexit
import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from shark.child import Child
from shark.kernels.triton.kernel import FUNCTION
from shark.kernels.triton.ptx import load_source

_child = Child({"TRITON_INTERPRET": "1", "OPENBLAS_NUM_THREADS": "1"})
atexit.register(_child.close)
_readable, _writable = [], []


def launch(kernel, grid, buffers):
    """`buffers` are arrays of bytes. The kernel changes its outputs in place."""
    count = len(kernel.inputs)
    results = _child.call(_run, kernel.body, kernel.pointers, grid, buffers[:count], buffers[count:], timeout_s=120)
    for buffer, result in zip(buffers[count:], results, strict=True):
        buffer[:] = result


def _run(source, pointers, grid, inputs, outputs):
    tl, interpreter = _triton()
    _readable[:], _writable[:] = inputs, outputs
    types = [tl.str_to_ty(pointer, None) for pointer in pointers]
    arguments = [
        tl.tensor(interpreter.TensorHandle(np.array([buffer.ctypes.data], np.uint64), kind), kind)
        for buffer, kind in zip([*inputs, *outputs], types, strict=True)
    ]
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        module = load_source(source, Path(folder))
        unary = interpreter.interpreter_builder.unary_op
        module.libdevice = SimpleNamespace(tanh=lambda x: tl.tensor(unary(x.handle, np.tanh), x.type))
        getattr(module, FUNCTION)[tuple(grid)](*arguments)
    return outputs


def _check(pointers, mask, buffers):
    places = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
    ends = places + pointers.get_element_ty().primitive_bitwidth // 8
    if not any(((places >= each.ctypes.data) & (ends <= each.ctypes.data + each.size)).all() for each in buffers):
        raise IndexError("an access is out of bounds")


@functools.cache
def _triton():
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.interpreter_builder, interpreter.TensorHandle
    load, store, cast = builder.create_masked_load, builder.create_masked_store, builder.cast_impl

    def checked_load(pointers, mask, *rest):
        _check(pointers, mask, _readable)
        return load(pointers, mask, *rest)

    def checked_store(pointers, values, mask, *rest):
        _check(pointers, mask, _writable)
        return store(pointers, values, mask, *rest)

    def rounding_cast(value, kind):
        if kind.scalar == tl.bfloat16:
            return handle(value.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return cast(value, kind)

    def dot(lhs, rhs, sums, precision, _):
        def widened(side):
            if side.dtype == tl.bfloat16:
                return side.data.view(ml_dtypes.bfloat16).astype(np.float32)
            # Tensor cores ignore the 13 bits that TF32 lacks.
            kept = 0xFFFFE000 if precision.name == "TF32" else 0xFFFFFFFF
            return (side.data.astype(np.float32).view(np.uint32) & np.uint32(kept)).view(np.float32)

        return handle(widened(lhs) @ widened(rhs) + sums.data, tl.float32)

    def reduce_by_halves(self, operands):
        """The interpreter's own way calls the combiner for each element."""
        data = operands[0].handle.data
        while data.shape[self.axis] > 1:
            halves = (self.to_tensor(half, tl.float32) for half in np.split(data, 2, self.axis))
            data = self.combine_fn.fn(*halves).handle.data
        return [self.to_tensor(data if self.keep_dims else data.squeeze(self.axis), tl.float32)]

    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    builder.cast_impl, builder.create_dot = rounding_cast, dot
    interpreter.ReduceOps.generic_reduce = reduce_by_halves
    return tl, interpreter
