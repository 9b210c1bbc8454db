import numpy as np
import onnx
import pytest
import torch
from support import as_torch, assert_close, bert_inputs, ops, tiny_bert

import shark


class Positional(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = tiny_bert(1)

    def forward(self, ids, mask, types):
        return self.bert(ids, attention_mask=mask, token_type_ids=types).to_tuple()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path, model, inputs = tmp_path_factory.mktemp("onnx") / "bert.onnx", Positional().eval(), as_torch(bert_inputs(2))
    axes = {name: {0: "batch", 1: "seq"} for name in inputs}
    names = {"input_names": list(inputs), "output_names": ["hidden", "pooled"]}
    torch.onnx.export(model, tuple(inputs.values()), path, dynamic_axes=axes, opset_version=14, dynamo=False, **names)
    return path, model, axes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_bert_runs_on_the_generated_kernels(exported, is_dynamic):
    path, model, axes = exported
    example = dict(reversed(bert_inputs(1, 20).items()))
    runner = shark.SharkRunner(path, example, dynamic_shapes=axes if is_dynamic else None)
    inputs = bert_inputs(3, 45) if is_dynamic else bert_inputs(1, 20)
    with torch.no_grad():
        hidden, pooled = model(*as_torch(inputs).values())
    output = runner(*inputs.values())
    assert_close((output["hidden"], output.pooled), (hidden, pooled))
    assert "attention" in ops(runner) and "3 matmuls as one" in ops(runner)
    inputs["input_ids"][0, 0] = 100
    with pytest.raises(shark.InputError, match="Index 100"):
        runner.forward(inputs)
    if is_dynamic:
        with pytest.raises(shark.SharkError, match="512"):
            runner.forward(bert_inputs(1, 513))


def test_a_damaged_file_and_an_unknown_op(tmp_path):
    (tmp_path / "damaged.onnx").write_bytes(b"not a model")
    with pytest.raises(shark.ModelError, match="Cannot read"):
        shark.SharkRunner(tmp_path / "damaged.onnx", (np.ones(3),))
    values = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [3])] for name in "xy"]
    graph = onnx.helper.make_graph([onnx.helper.make_node("RandomUniformLike", ["x"], ["y"])], "g", *values)
    onnx.save(
        onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]),
        tmp_path / "r.onnx",
    )
    with pytest.raises(shark.ModelError, match="random numbers"):
        shark.SharkRunner(tmp_path / "r.onnx", (np.ones(3, np.float32),))
