"""A generated kernel, ready to be put into a module."""

from dataclasses import dataclass

from shark.graph.expr import Tensor


@dataclass(frozen=True)
class Kernel:
    name: str
    body: str  # reads and writes %binding0 and up: the inputs, then the outputs
    grid: tuple[int, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def executable(self, symbol: str) -> str:
        counts = [*self.grid, 1, 1, 1][:3]
        constants = "\n".join(f"%{axis} = arith.constant {n} : index" for axis, n in zip("xyz", counts, strict=True))
        bindings = ", ".join(f"%binding{i}: !stream.binding" for i in range(len(self.inputs) + len(self.outputs)))
        return f"""
stream.executable private @{symbol} {{
  stream.executable.export public @{symbol} workgroups() -> (index, index, index) {{
    {constants}
    stream.return %x, %y, %z : index, index, index
  }}
  builtin.module {{
    func.func @{symbol}({bindings}) attributes {{
      translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>
    }} {{
{self.body}
      return
    }}
  }}
}}"""
