"""Models and checks that several test files share."""

import numpy as np
import torch

import shark
from shark.runtime.tree import Tree
from shark.verify import relative_error


class Function(torch.nn.Module):
    """A function as a model. Its weights are passed after the inputs."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(torch.as_tensor(weight) for weight in weights)

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def leaves(value):
    return [np.asarray(leaf) for leaf in Tree.flatten(value)[1]]


def assert_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
        assert relative_error(ours, theirs) <= tolerance


def matches_torch(model, *inputs, tolerance=1e-5, **options):
    """Compiles `model` and compares it with PyTorch. Returns the runner."""
    runner = shark.SharkRunner(model, inputs, verify=False, **options)
    with torch.no_grad():
        assert_close(runner.forward(inputs), model(*map(torch.as_tensor, inputs)), tolerance)
    return runner


def ops(runner):
    return [row.op for row in runner.dispatches]


def cpu_entry(tile=None, vector=None, **rest):
    sizes = {"work_group_tile_sizes": tile, "vector_tile_sizes": vector}
    return {"pipeline": "CPU", **{key: value for key, value in sizes.items() if value}, **rest}


def gpu_entry(pipeline, tile, threads, **rest):
    return {"pipeline": pipeline, "work_group_tile_sizes": tile, "work_group_sizes": threads, **rest}


def triton_entry(tile=None, warps=None, **rest):
    sizes = {"work_group_tile_sizes": tile, "work_group_sizes": warps and [32 * warps]}
    return {"pipeline": "GPU_TRITON", "match": {}, **{key: value for key, value in sizes.items() if value}, **rest}


def tiny_bert(layers=2, **sizes):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128, **sizes}
    config = transformers.BertConfig(vocab_size=100, num_hidden_layers=layers, initializer_range=0.1, **sizes)
    return transformers.BertModel(config).eval()


def in_tensorflow(bert):
    from shark.examples.shark_inference.bert_tf import Bert

    return Bert(bert.config.to_dict(), {name: tensor.numpy() for name, tensor in bert.state_dict().items()})


def bert_inputs(batch=1, length=32):
    ids = np.random.default_rng(0).integers(0, 100, (batch, length))
    mask = (np.arange(length) < length - 3 - np.arange(batch)[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


def as_torch(inputs):
    return {name: torch.as_tensor(array) for name, array in inputs.items()}


def only_runtime(code):
    """`code`, on a machine that has only NumPy and IREE's runtime."""
    absent = {"torch", "tensorflow", "iree.compiler", "rich", "pydantic", "platformdirs", "triton"}
    return f"import sys; sys.modules.update(dict.fromkeys({sorted(absent)})); {code}"
