"""A generated kernel, ready to be put into a module."""

from dataclasses import dataclass

from shark.graph.expr import Tensor
from shark.graph.sizes import Size, Symbol


@dataclass(frozen=True)
class Kernel:
    name: str
    body: str  # reads %size0 and up, and %binding0 and up: the inputs, then the outputs
    grid: tuple[Size, ...]
    inputs: tuple[Tensor, ...]
    symbols: tuple[Symbol, ...]
    outputs: tuple[Tensor, ...]

    @property
    def workload(self) -> list[Size]:
        """The dynamic axes of the grid, which each dispatch supplies."""
        return [count for count in self.grid if not isinstance(count, int)]

    def executable(self, symbol: str) -> str:
        counts = dict(zip("xyz", [*self.grid, 1, 1, 1], strict=False))
        workload = ", ".join(f"%{axis}: index" for axis, n in counts.items() if not isinstance(n, int))
        constants = "\n".join(
            f"%{axis} = arith.constant {n} : index" for axis, n in counts.items() if isinstance(n, int)
        )
        arguments = [f"%binding{i}: !stream.binding" for i in range(len(self.inputs) + len(self.outputs))]
        arguments[len(self.inputs) : len(self.inputs)] = [f"%size{i}: index" for i in range(len(self.symbols))]
        return f"""
stream.executable private @{symbol} {{
  stream.executable.export public @{symbol} workgroups({workload}) -> (index, index, index) {{
    {constants}
    stream.return %x, %y, %z : index, index, index
  }}
  builtin.module {{
    func.func @{symbol}({", ".join(arguments)}) attributes {{
      translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>
    }} {{
{self.body}
      return
    }}
  }}
}}"""
