"""Runs a PTX kernel in NumPy. A register is an array of bits, with an element for each thread of the grid.

It knows the instructions that IREE emits for matmuls and their neighbours. It checks indexing, bounds, alignment,
barriers and the layout of tensor-core fragments. It says nothing of speed, nor of a GPU's last bit of rounding.
"""

import math
import operator

import ml_dtypes
import numpy as np

WARP = 32
_BUFFER_SHIFT = 40  # A pointer holds its buffer's number above this bit.
_NOBODY, _SEVERAL = -1, -2

_TYPES = {
    "pred": np.dtype(bool),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"uint{bits}") for kind in "ub" for bits in (8, 16, 32, 64)},
}

_ARITHMETIC = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "div": lambda a, b: (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "mad": lambda a, b, c: a * b + c,
    "max": np.fmax,
    "min": np.fmin,
    "mul": np.multiply,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rem": np.fmod,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}


class KernelFault(Exception):
    """The kernel did something that is undefined on a GPU."""


def launch(kernel, grid, block, shared_bytes, buffers, constants=()):
    """`buffers` are arrays of bytes, which the kernel changes in place."""
    with np.errstate(all="ignore"):
        _Grid(kernel, grid, block, shared_bytes, buffers, constants).run()


def _bits(values):
    return values.view(f"u{values.itemsize}").astype(np.uint64)


def _typed(bits, kind):
    return bits.astype(f"u{_TYPES[kind].itemsize}").view(_TYPES[kind])


def _width(kind):
    return _TYPES[kind].itemsize * 8


class _SharedMemory:
    """Each block's own bytes, and which warp has touched them since the last barrier."""

    def __init__(self, blocks, size):
        self.size = size
        self.bytes = np.full(blocks * size, 0xFF, np.uint8)  # NaN in every type
        self._reader, self._writer = np.full((2, blocks * size), _NOBODY)

    def barrier(self):
        self._reader[:] = self._writer[:] = _NOBODY

    def touch(self, places, warps, writes):
        for users in (self._writer, self._reader) if writes else (self._writer,):
            if ((users[places] != _NOBODY) & (users[places] != warps)).any():
                raise KernelFault("warps race in shared memory")
        users = self._writer if writes else self._reader
        before = users[places]
        users[places] = warps
        users[places[(users[places] != warps) | ((before != _NOBODY) & (before != warps))]] = _SEVERAL


class _Grid:
    def __init__(self, kernel, grid, block, shared_bytes, buffers, constants):
        if math.prod(block) % WARP and kernel.matrix_types:
            raise KernelFault("mma.sync in a partial warp")
        self.kernel, self.buffers = kernel, buffers
        self.shared = _SharedMemory(math.prod(grid), shared_bytes)
        self.count = math.prod(grid) * math.prod(block)
        self.local = np.full(self.count * kernel.local_bytes, 0xFF, np.uint8)
        self.block, thread = np.divmod(np.arange(self.count), math.prod(block))
        self.warp, self.lane = np.divmod(thread, WARP)
        self.registers = {"%laneid": _bits(self.lane)}
        for name, flat, sizes in (("%tid", thread, block), ("%ctaid", self.block, grid)):
            for axis, place in zip("xyz", np.unravel_index(flat, sizes, order="F"), strict=True):
                self.registers[f"{name}.{axis}"] = _bits(place.copy())
        pointers = [(number + 1) << _BUFFER_SHIFT for number in range(len(buffers))]
        self.parameters = dict(zip(kernel.parameters, [*pointers, *constants], strict=True))

    def run(self):
        code = self.kernel.instructions
        # Threads wait at an instruction that needs their warp, or their block, until no others can move.
        waits = [{"mma": 1, "shfl": 1, "bar": 2, "barrier": 2}.get(each.opcode, 0) for each in code]
        rank = np.argsort(np.argsort([*waits, 3], kind="stable"))
        self.next = np.zeros(self.count, int)
        while (place := self.next[rank[self.next].argmin()]) < len(code):
            instruction = code[place]
            self.active = self.next == place
            self.next[self.active] += 1
            if guard := instruction.guard:
                self.active &= self.read(guard.lstrip("!"), "pred") != guard.startswith("!")
            if instruction.opcode in _ARITHMETIC:
                self.arithmetic(instruction.opcode, instruction.modifiers, *instruction.operands)
            elif self.active.any():
                getattr(self, f"op_{instruction.opcode}")(instruction.modifiers, *instruction.operands)

    def read(self, name, kind="b64"):
        if name.startswith("%"):
            return _typed(self.registers.get(name, np.zeros(self.count, np.uint64)), kind)
        if name.startswith(("__dynamic_shared_memory__", "__local_depot")):
            name = "0"
        value = int(name[2:], 16) if name.startswith(("0f", "0d")) else int(name.rstrip("U"), 0)
        return _typed(np.full(self.count, value % (2 if kind == "pred" else 2**64), np.uint64), kind)

    def write(self, name, values):
        self.registers[name] = np.where(self.active, _bits(values), self.registers.get(name, np.uint64(0)))

    def unpacked(self, name, kind, count):
        return [_typed(self.read(name) >> (_width(kind) * place), kind) for place in range(count)]

    def write_packed(self, name, parts):
        self.write(name, sum(_bits(part) << (part.itemsize * 8 * place) for place, part in enumerate(parts)))

    def arithmetic(self, opcode, modifiers, result, *sources):
        kind, function = modifiers[-1], _ARITHMETIC[opcode]
        if "NaN" in modifiers:
            function = {"max": np.maximum, "min": np.minimum}[opcode]
        if kind.endswith("x2"):
            halves = zip(*(self.unpacked(name, kind[:-2], 2) for (name,) in sources), strict=True)
            self.write_packed(*result, [function(*half).astype(half[0].dtype) for half in halves])
            return
        values = [self.read(name, kind) for (name,) in sources]
        if "wide" in modifiers or "hi" in modifiers:
            double = f"{kind[0]}{2 * _width(kind)}"
            factors = [value.astype(_TYPES[double]) for value in values[:2]]
            wide = function(*factors, *(self.read(name, double) for (name,) in sources[2:]))
            self.write(*result, wide if "wide" in modifiers else (wide >> _width(kind)).astype(_TYPES[kind]))
        else:
            self.write(*result, function(*values).astype(_TYPES[kind]))

    def op_mov(self, modifiers, results, sources):
        if len(results) == len(sources):
            self.write(*results, self.read(*sources, modifiers[-1]))
            return
        kind = f"b{_width(modifiers[-1]) // max(len(results), len(sources))}"
        if len(sources) > 1:
            self.write_packed(*results, [self.read(name, kind) for name in sources])
        else:
            for name, part in zip(results, self.unpacked(*sources, kind, len(results)), strict=True):
                self.write(name, part)

    def op_cvt(self, modifiers, result, *sources):
        *_, to, kind = modifiers
        values = [self.read(name, kind).astype(_TYPES[to.removesuffix("x2")]) for (name,) in reversed(sources)]
        self.write_packed(*result, values)

    def op_setp(self, modifiers, results, left, right, other=None):
        test, *joined, kind = modifiers
        if kind.endswith("x2"):
            pairs = zip(self.unpacked(*left, kind[:-2], 2), self.unpacked(*right, kind[:-2], 2), strict=True)
        else:
            pairs = [(self.read(*left, kind), self.read(*right, kind))]
        for name, (a, b) in zip(results, pairs, strict=True):
            unordered = (a != a) | (b != b)
            if test in ("nan", "num"):
                outcome = unordered == (test == "nan")
            else:
                outcome = np.where(unordered, test.endswith("u"), getattr(operator, test[:2])(a, b))
            self.write(name, _ARITHMETIC[joined[0]](outcome, self.read(*other, "pred")) if joined else outcome)

    def op_selp(self, modifiers, result, chosen, other, condition):
        (kind,) = modifiers
        self.write(*result, np.where(self.read(*condition, "pred"), self.read(*chosen, kind), self.read(*other, kind)))

    def op_bfe(self, modifiers, result, *sources):
        assert modifiers[0].startswith("u")
        value, start, length = (self.read(*source, modifiers[0]) for source in sources)
        self.write(*result, (value >> start) & ((1 << length) - 1))

    def op_prmt(self, modifiers, result, low, high, selectors):
        assert modifiers == ("b32",)
        both = self.read(*low, "b32") | _bits(self.read(*high, "b32")) << 32
        self.write_packed(*result, [_typed(both >> 8 * (self.read(*selectors) >> 4 * i & 7), "b8") for i in range(4)])

    def op_bra(self, _, label):
        self.next[self.active] = self.kernel.labels[label[0]]

    def op_ret(self, *_):
        self.next[self.active] = len(self.kernel.instructions)

    def op_bar(self, *_):
        self.shared.barrier()

    op_barrier = op_bar

    def op_shfl(self, modifiers, results, source, lanes, *_):
        other = {"bfly": self.lane ^ self.read(*lanes, "s32"), "idx": self.read(*lanes, "s32")}[modifiers[1]]
        self.write(results[0], self.read(*source)[np.arange(self.count) - self.lane + other])
        for valid in results[1:]:
            self.write(valid, self.active)

    def op_ld(self, modifiers, results, address):
        kind = modifiers[-1]
        if modifiers[0].startswith("param"):
            self.write(*results, self.read(str(self.parameters[address[0]]), kind))
            return
        memory, places = self.locate(modifiers, address, len(results), writes=False)
        values = np.zeros((len(results), self.count), _TYPES[kind])
        values[:, self.active] = memory[places].view(_TYPES[kind]).T
        for name, value in zip(results, values, strict=True):
            self.write(name, value.astype(np.int64) if kind.startswith("s") else value)

    def op_st(self, modifiers, address, sources):
        memory, places = self.locate(modifiers, address, len(sources), writes=True)
        values = np.stack([self.read(name, modifiers[-1])[self.active] for name in sources], axis=1)
        memory[places] = values.view(np.uint8)

    def locate(self, modifiers, address, elements, writes):
        """The memory that an access reaches, and a row of places in it for each active thread."""
        size = elements * _TYPES[modifiers[-1]].itemsize
        starts = sum(self.read(term, "s64") for term in address)[self.active]
        if "shared" in modifiers:
            memory, limit = self.shared.bytes, self.shared.size
        elif "local" in modifiers:
            memory, limit = self.local, self.kernel.local_bytes
        else:
            number = round(starts[0] / 2**_BUFFER_SHIFT)
            memory, starts = self.buffers[number - 1], starts - (number << _BUFFER_SHIFT)
            limit = len(memory)
        if (starts % size).any():
            raise KernelFault("an access is misaligned")
        if starts.min() < 0 or starts.max() + size > limit:
            raise KernelFault("an access is out of bounds")
        places = starts[:, None] + np.arange(size)
        if "shared" in modifiers:
            places += self.block[self.active, None] * limit
            self.shared.touch(places, self.warp[self.active, None], writes)
        elif "local" in modifiers:
            places += np.flatnonzero(self.active)[:, None] * limit
        return memory, places

    def op_mma(self, modifiers, results, left, right, sums):
        """The layouts are those of the PTX manual's "Matrix Fragments for mma.m16n8k16"."""
        kind = modifiers[-2]
        assert modifiers == ("sync", "aligned", "m16n8k16", "row", "col", "f32", kind, kind, "f32")
        by_warp = self.active.reshape(-1, WARP)
        if (by_warp != by_warp[:, :1]).any():
            raise KernelFault("mma.sync in a partial warp")

        def fragments(names):
            """Indexed by register, element of the register, warp, group of four lanes, and lane of the group."""
            return np.array([self.unpacked(name, kind, 2) for name in names], np.float32).reshape(
                -1, 2, len(by_warp), 8, 4
            )

        # A's row is (lower half, group). K is (far half, lane, element). B's column is the group.
        a = fragments(left).reshape(2, 2, 2, -1, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(-1, 16, 16)
        b = fragments(right).transpose(2, 0, 4, 1, 3).reshape(-1, 16, 8)
        # The result's row is (lower half, group), and its column is (lane, element).
        products = (a @ b).reshape(-1, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, -1)
        for name, value in zip(results, products + [self.read(name, "f32") for name in sums], strict=True):
            self.write(name, value)
