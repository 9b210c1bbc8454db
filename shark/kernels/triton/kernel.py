"""A Triton kernel, and the executable that stands for it in a module until its PTX is linked."""

import hashlib
from dataclasses import dataclass

from shark.kernels.kernel import Kernel

FUNCTION = "shark_kernel"
WARP = 32
MAX_BINDINGS = 16  # IREE's CUDA driver refuses a kernel with more


@dataclass(frozen=True)
class TritonKernel(Kernel):
    """`body` is a Python module. Its FUNCTION takes a pointer to each input, and then to each output."""

    pointers: tuple[str, ...]  # their types, as Triton spells them
    warps: int
    stages: int

    @property
    def object_name(self) -> str:
        """Tells kernels apart. IREE would otherwise merge executables that differ only in their PTX."""
        identity = repr((self.body, self.pointers, self.warps, self.stages))
        return f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.ptx"

    def executable(self, symbol: str) -> str:
        (count,) = self.grid
        access = [", ReadOnly"] * len(self.inputs) + [""] * len(self.outputs)
        bindings = ", ".join(f"#hal.pipeline.binding<storage_buffer{each}>" for each in access)
        return f"""
hal.executable.source private @{symbol} <objects = <{{
  #hal.executable.target<"cuda", "cuda-nvptx-fb"> = [#hal.executable.object<{{path = "{self.object_name}"}}>]
}}>> {{
  hal.executable.export public @{symbol} ordinal(0) layout(#hal.pipeline.layout<bindings = [{bindings}]>)
      count(%device: !hal.device) -> (index, index, index) {{
    %count = arith.constant {count} : index
    %one = arith.constant 1 : index
    hal.return %count, %one, %one : index, index, index
  }} <workgroup_size = [{self.warps * WARP} : index, 1 : index, 1 : index]>
}}"""
