"""The config format, version 1. docs/config.md describes it."""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt

from shark.errors import ConfigWarning
from shark.graph.matmuls import MatmulShape
from shark.targets import TARGETS, Target

VERSION = 1
MAX_TILE = 1 << 20

Precision = Literal["f32", "tf32", "f16", "bf16", "int16", "int8"]
Pipeline = Literal[
    "CPU", "GPU", "GPU_TENSORCORE", "GPU_TRITON", "SPIRVCooperativeMatrixVectorize", "SPIRVMatmulPromoteVectorize"
]
_PIPELINES = {name.lower(): name for name in get_args(Pipeline)}

# A script that divides writes 64.0.
Whole = Annotated[StrictInt, BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]
Size = Annotated[Whole, Field(ge=1)]
Tile = Annotated[Whole, Field(ge=1, le=MAX_TILE)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Match(_Section):
    """A key that is left out matches anything."""

    op: Literal["matmul", "batch_matmul", "conv"] | None = None
    b: Size | None = None
    m: Size | None = None
    n: Size | None = None
    k: Size | None = None
    stride: Size | None = None
    dtype: Literal["f16", "bf16", "f32", "f64", "i8", "i16", "i32", "i64"] | None = None
    index: Annotated[Whole, Field(ge=0)] | None = None  # one op, by its place among all of the model's

    @staticmethod
    def exactly(shape: MatmulShape) -> "Match":
        sizes = {"b": shape.b if shape.b > 1 else None, "m": shape.m, "n": shape.n, "k": shape.k}
        fixed = {axis: size for axis, size in sizes.items() if axis not in shape.dynamic}
        fixed |= {"stride": shape.stride} if shape.is_convolution else {}
        return Match.model_validate({"op": shape.op, **fixed, "dtype": shape.dtype})

    def accepts(self, shape: MatmulShape) -> bool:
        given = self.model_dump(exclude_none=True, exclude={"op", "index"})
        # Where `b` is given it says all that `op` could.
        is_same_op = self.op in (None, shape.op) or self.b is not None
        is_same_kind = (self.op == "conv") == shape.is_convolution
        return is_same_kind and is_same_op and all(getattr(shape, key) == value for key, value in given.items())


class Entry(_Section):
    match: Match | None = None
    pipeline: Annotated[Pipeline, BeforeValidator(lambda name: _PIPELINES.get(str(name).strip().lower(), name))]
    work_group_tile_sizes: Annotated[list[Tile], Field(min_length=3, max_length=5)] | None = None
    work_group_sizes: Annotated[list[Tile], Field(min_length=1, max_length=3)] | None = None
    vector_tile_sizes: Annotated[list[Tile], Field(min_length=2, max_length=4)] | None = None
    pipeline_depth: Annotated[Whole, Field(ge=0, le=64)] | None = None
    split_k: Tile = 1
    precision: Precision | None = None  # of the operands. Sums are at least 32 bits wide.
    winograd: Literal[0, 2, 4] | None = None  # for 3x3 convolutions on the CPU
    # These three are for the SPIR-V pipelines.
    parallel_tile_sizes: Annotated[list[Tile], Field(min_length=2, max_length=3)] | None = None
    subgroup_size: Tile | None = None
    store_stage: Literal[0, 1] | None = None


class Hardware(_Section):
    device: Literal[(*TARGETS, "gpu")] | None = None  # type: ignore[valid-type]
    arch: str | None = None

    @staticmethod
    def of(target: Target) -> "Hardware":
        return Hardware(device=target.device, arch=target.arch)


class Config(_Section):
    version: Literal[1] = 1
    target: Hardware = Hardware()
    tolerance: Annotated[float, Field(ge=0, lt=1, strict=True)] | None = None  # that the formats were chosen for
    options: list[Entry]

    @staticmethod
    def keyed(entries: Mapping[MatmulShape, Sequence[Entry]], target: Target) -> "Config":
        """One entry for each shape, from the settings of every op of that shape."""
        options: dict[Match, Entry] = {}  # Shapes that differ only where they are dynamic share an entry.
        for shape, settings in entries.items():
            first, *rest = (entry.model_copy(update={"match": Match.exactly(shape)}) for entry in settings)
            if any(other != first for other in rest):
                warnings.warn(
                    f"Ops of {shape} differ in their settings. The first is written.", ConfigWarning, stacklevel=2
                )
            options.setdefault(Match.exactly(shape), first)
        return Config(target=Hardware.of(target), options=list(options.values()))

    def to_json(self) -> str:
        """One entry to a line, so that files diff well."""
        entries = [json.dumps(entry.model_dump(exclude_defaults=True)) for entry in self.options]
        options = "".join(f"\n    {entry}," for entry in entries).removesuffix(",")
        target = json.dumps(self.target.model_dump(exclude_none=True))
        target += "" if self.tolerance is None else f',\n  "tolerance": {self.tolerance}'
        return f'{{\n  "version": {self.version},\n  "target": {target},\n  "options": [{options}\n  ]\n}}\n'


def keys_at(path: Sequence[Any]) -> list[str]:
    """The keys that are valid in the object at `path`."""
    sections: dict[Any, type[_Section]] = {"match": Match, "target": Hardware}
    return list((sections.get(path[-1], Entry) if path else Config).model_fields)
