import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, bert_inputs, in_tensorflow, normal, ops, tiny_bert

import shark


class Dense(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(normal(8, 5))
        self.bias = tf.constant(normal(5))

    @tf.function(input_signature=[tf.TensorSpec((None, 8))])
    def forward(self, x):
        return tf.nn.relu(x @ self.kernel + self.bias)


def two_input_keras_model():
    tokens, extra = keras.Input((6, 16), name="tokens"), keras.Input((16,), name="extra")
    x = keras.layers.LayerNormalization()(keras.layers.MultiHeadAttention(2, 8)(tokens, tokens))
    x = keras.layers.Dropout(0.5)(keras.layers.GlobalAveragePooling1D()(x) + extra)
    return keras.Model([tokens, extra], keras.layers.Dense(3, activation="gelu")(x))


def test_a_module_is_snapshotted_and_stands_in_for_its_model():
    model, x = Dense(), normal(3, 8)
    runner, expected = shark.SharkRunner(model, (x,)), model.forward(x)
    model.kernel.assign(tf.zeros((8, 5)))
    assert isinstance(runner(x=tf.constant(x)), tf.Tensor)
    assert isinstance(runner.forward((x,)), np.ndarray)
    assert_close(runner(x), expected)


def test_any_tf_function():
    @tf.function
    def function(x, parts):
        return {"product": x @ parts["y"], "count": tf.reduce_sum(tf.cast(x > 0, tf.int32))}

    inputs = (normal(3, 4), {"y": normal(4, 2)})
    assert_close(shark.SharkRunner(function, inputs).forward(inputs), function(*inputs))


def test_a_keras_model_takes_its_inputs_in_every_way(tmp_path):
    model, inputs = two_input_keras_model(), [normal(2, 6, 16), normal(2, 16)]
    model.save(tmp_path / "model.keras")
    runner = shark.SharkRunner(tmp_path / "model.keras", tuple(inputs))
    named = {"extra": inputs[1], "tokens": inputs[0]}
    for output in (
        runner(inputs),
        runner(*inputs),
        runner(named),
        shark.SharkRunner(model, named).forward(named),
    ):
        assert_close(output, model(inputs))
    assert "attention" in ops(runner)


def test_saved_model_folders(tmp_path):
    module, x = Dense(), normal(3, 8)
    sequential = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
    only_signature = tf.Module()
    only_signature.kernel = module.kernel
    tf.saved_model.save(module, str(tmp_path / "module"))
    tf.saved_model.save(only_signature, str(tmp_path / "signature"), module.forward.get_concrete_function())
    sequential.export(tmp_path / "keras", verbose=False)
    for name, expected in {
        "module": module.forward,
        "signature": module.forward,
        "keras": sequential,
    }.items():
        assert_close(shark.SharkRunner(tmp_path / name, (x,)).forward((x,)), expected(x))


def test_the_example_bert_is_the_hugging_face_one():
    bert, inputs = tiny_bert(), bert_inputs(batch=2, length=19)
    runner = shark.SharkRunner(in_tensorflow(bert), inputs)
    assert_close(runner.forward(inputs), dict(shark.SharkRunner(bert, inputs).forward(inputs)))
    assert ops(runner).count("attention") == ops(runner).count("3 matmuls as one") == 2
    inputs["input_ids"][1, 2] = 100
    with pytest.raises(shark.InputError, match=r"Index 100 is out of range for tf.gather at .*bert_tf.py"):
        runner.forward(inputs)


def test_random_numbers_are_refused():
    with pytest.raises(shark.ModelError, match=r"random numbers .*test_tensorflow.py"):
        shark.SharkRunner(tf.function(lambda x: x + tf.random.normal((3,))), (normal(3),))


def test_inputs_that_tensorflow_rejects():
    with pytest.raises(shark.ModelError, match="could not trace"):
        shark.SharkRunner(Dense(), (normal(3, 9),))


def test_xla_starts_without_a_word(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    code = (
        "import sys, tensorflow as tf, shark; print('imported', file=sys.stderr); "
        "shark.SharkRunner(tf.function(tf.abs), (tf.ones(2),), compile_only=True); print('built', file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stderr.endswith("imported\nbuilt\n")


def test_a_loop_runs_generated_kernels_and_shares_operands_with_what_follows():
    weight = tf.constant(normal(12, 12) / 4)

    @tf.function
    def function(x, other, steps):
        scaled = x * 0.5

        def step(count, state):
            return count + 1, tf.tanh(state @ other + scaled @ weight)

        state = tf.while_loop(lambda count, _: count < steps, step, (0, x))[1]
        return state @ other, scaled @ tf.transpose(weight)

    inputs = normal(5, 12), normal(12, 12, seed=1) / 4
    runner = shark.SharkRunner(function, (*inputs, np.int32(3)))
    assert sum(row.matmuls for row in runner.dispatches if row.source == "untuned") == 4
    for steps in (np.int32(0), np.int32(4)):
        assert_close(runner(*inputs, steps), function(*inputs, steps))
