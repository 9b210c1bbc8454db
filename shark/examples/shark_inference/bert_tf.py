"""BERT in plain TensorFlow, from a Hugging Face checkpoint. transformers has no TensorFlow models."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from safetensors.numpy import load_file

from shark.errors import ModelError
from shark.runtime.tensors import Array


class Bert(tf.Module):  # type: ignore[misc]
    def __init__(self, config: Mapping[str, Any], checkpoint: Mapping[str, Array]) -> None:
        super().__init__()
        if config.get("model_type") != "bert" or config.get("hidden_act", "gelu") != "gelu":
            raise ModelError("This example builds only BERT with GELU in TensorFlow. Try minilm_torch for this model.")
        self._layers, self._heads = config["num_hidden_layers"], config["num_attention_heads"]
        self._epsilon = config.get("layer_norm_eps", 1e-12)
        self._weights = {}
        for key, values in checkpoint.items():
            name = key.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")
            if name.startswith(("embeddings.", "encoder.", "pooler.")) and not name.endswith("_ids"):
                is_kernel = values.ndim == 2 and not name.startswith("embeddings.")
                self._weights[name] = tf.Variable((values.T if is_kernel else values).astype("float32"))

    @staticmethod
    def from_folder(folder: Path) -> "Bert":
        return Bert(json.loads((folder / "config.json").read_bytes()), load_file(folder / "model.safetensors"))

    @tf.function  # type: ignore[untyped-decorator]
    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> dict[str, Any]:
        x = (
            tf.gather(self._weights["embeddings.word_embeddings.weight"], input_ids)
            + tf.gather(self._weights["embeddings.token_type_embeddings.weight"], token_type_ids)
            + self._weights["embeddings.position_embeddings.weight"][: input_ids.shape[1]]
        )
        x = self._norm("embeddings.LayerNorm", x)
        mask = (1.0 - tf.cast(attention_mask, tf.float32))[:, None, None, :] * tf.float32.min
        for layer in (f"encoder.layer.{number}" for number in range(self._layers)):
            attended = self._dense(f"{layer}.attention.output.dense", self._attend(f"{layer}.attention.self", x, mask))
            x = self._norm(f"{layer}.attention.output.LayerNorm", attended + x)
            hidden = self._dense(f"{layer}.intermediate.dense", x)
            hidden = 0.5 * hidden * (1.0 + tf.math.erf(hidden * 0.5**0.5))
            x = self._norm(f"{layer}.output.LayerNorm", self._dense(f"{layer}.output.dense", hidden) + x)
        if "pooler.dense.weight" not in self._weights:
            return {"last_hidden_state": x}
        return {"last_hidden_state": x, "pooler_output": tf.tanh(self._dense("pooler.dense", x[:, 0]))}

    def _attend(self, name: str, x: Any, mask: Any) -> Any:
        batch, length, width = x.shape
        query, key, value = (
            tf.transpose(tf.reshape(self._dense(f"{name}.{part}", x), (batch, length, self._heads, -1)), (0, 2, 1, 3))
            for part in ("query", "key", "value")
        )
        scores = tf.matmul(query, key, transpose_b=True) * (width // self._heads) ** -0.5 + mask
        return tf.reshape(tf.transpose(tf.nn.softmax(scores) @ value, (0, 2, 1, 3)), x.shape)

    def _dense(self, name: str, x: Any) -> Any:
        return x @ self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]

    def _norm(self, name: str, x: Any) -> Any:
        centred = x - tf.reduce_mean(x, -1, keepdims=True)
        scale = tf.math.rsqrt(tf.reduce_mean(centred * centred, -1, keepdims=True) + self._epsilon)
        return centred * scale * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]
