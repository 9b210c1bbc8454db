"""MiniLM's architecture in plain PyTorch, so that a machine without transformers can run it for comparison."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shark.runtime.tensors import Array, to_numpy
from shark.runtime.timing import seconds_of

WIDTH, HEADS, HIDDEN, VOCABULARY, POSITIONS = 384, 12, 1536, 30522, 512


class _Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.first_norm, self.second_norm = (nn.LayerNorm(WIDTH, 1e-12) for _ in range(2))

    def forward(self, x: Any, mask: Any) -> Any:
        heads = (part(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in (self.query, self.key, self.value))
        attended = nn.functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)
        x = self.first_norm(self.output(attended) + x)
        return self.second_norm(self.down(nn.functional.gelu(self.up(x))) + x)


class Bert(nn.Module):  # type: ignore[misc]
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.words, self.types = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(2, WIDTH)
        self.positions, self.norm = nn.Embedding(POSITIONS, WIDTH), nn.LayerNorm(WIDTH, 1e-12)
        self.layers = nn.ModuleList(_Layer() for _ in range(layers))
        self.pooler = nn.Linear(WIDTH, WIDTH)

    def forward(self, ids: Any, attention_mask: Any, type_ids: Any) -> tuple[Any, Any]:
        x = self.norm(self.words(ids) + self.types(type_ids) + self.positions.weight[: ids.shape[1]])
        mask = attention_mask[:, None, None, :] != 0
        for layer in self.layers:
            x = layer(x, mask)
        return x, self.pooler(x[:, 0]).tanh()


def with_weights(layers: int, weights: Mapping[str, Array]) -> Any:
    """The parameters share the memory of `weights`."""
    model = Bert(layers).eval()
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()}, assign=True)
    return model


def rivals(
    model: Any, inputs: Sequence[Array], device: str, threads: int
) -> Iterator[tuple[str, Callable[[], list[Array]], Callable[[], float]]]:
    """PyTorch's ways to run the model: a name, a call for the outputs, and a timed call."""
    torch.set_num_threads(threads)
    model, tensors = model.to(device), [torch.tensor(array, device=device) for array in inputs]
    is_cuda = device != "cpu"

    def call(function: Any, precision: str) -> Any:
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        with torch.no_grad(), torch.autocast("cuda") if precision == "f16" else contextlib.nullcontext():
            outputs = function(*tensors)
        if is_cuda:
            torch.cuda.synchronize(device)
        return outputs

    def outputs(run: Callable[[], Any]) -> list[Array]:
        for _ in range(3):  # CUDA graphs are recorded on a later call than the first.
            run()
        return [to_numpy(output.float()) for output in run()]

    for precision in ("f32", "tf32", "f16") if is_cuda else ("f32",):
        functions = {"PyTorch eager": model, "torch.compile": torch.compile(model)}
        if is_cuda:
            functions["torch.compile with CUDA graphs"] = torch.compile(model, mode="reduce-overhead")
        for name, function in functions.items():
            run = functools.partial(call, function, precision)
            yield f"{name}, {precision}", functools.partial(outputs, run), functools.partial(seconds_of, run)
