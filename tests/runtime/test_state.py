import numpy as np
import pytest
import tensorflow as tf
import torch
from support import Function, assert_close, normal

import shark


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(3, 8))
        self.register_buffer("place", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.keys.index_copy_(0, self.place, x)
        self.place += 1
        return self.keys.sum(0)


def test_a_cache_written_in_place_persists_and_the_check_does_not_advance_it(tmp_path):
    model, steps = Cache(), [torch.as_tensor(normal(1, 8, seed=i)) for i in range(3)]
    runner = shark.SharkRunner(model, (steps[0],))
    runner.save(tmp_path / "cache.shark")
    assert model.place == 0 and not model.keys.any()
    expected, loaded = [model(x) for x in steps], shark.load(tmp_path / "cache.shark")
    assert_close([runner(x) for x in steps], expected)
    assert_close([loaded(x) for x in steps], expected)
    with pytest.raises(shark.InputError, match="Index 3"):
        runner(steps[0])
    runner.reset()
    assert_close(runner(steps[0]), expected[0])


def test_a_tf_variable_persists():
    class Total(tf.Module):
        def __init__(self):
            self.scale, self.calls, self.total = tf.Variable(2.0), tf.Variable(0), tf.Variable(tf.zeros(3))

        @tf.function
        def forward(self, x):
            self.total.assign_add(x * self.scale)
            return self.total + tf.cast(self.calls.assign_add(1), tf.float32)

    model = Total()
    runner = shark.SharkRunner(model, (normal(3),))
    assert model.calls.numpy() == 0
    for seed in range(3):
        assert_close(runner(normal(3, seed=seed)), model.forward(normal(3, seed=seed)))


def test_batch_norm_left_in_training_mode_behaves_as_in_pytorch():
    model, x = torch.nn.BatchNorm1d(4), torch.as_tensor(normal(6, 4))
    runner = shark.SharkRunner(model, (x,))
    assert not model.running_mean.any()
    assert_close(runner(x * 3), model(x * 3).detach())


def test_an_input_that_the_model_writes_to():
    x = np.ones(3, np.float32)
    runner = shark.SharkRunner(Function(lambda x: x.mul_(2).sum()), (x,))
    assert (runner(x), runner(torch.from_numpy(x)), x[0]) == (6, 12, 4)
    x.flags.writeable = False
    with pytest.raises(shark.InputError, match="read-only"):
        runner(x)


@pytest.mark.parametrize("start", [0, torch.zeros(1)])
def test_state_in_a_plain_attribute_is_refused(start):
    class Counter(torch.nn.Module):
        def forward(self, x):
            self.count = self.count + 1
            return x + self.count

    model = Counter()
    model.count = start
    with pytest.raises(shark.ModelError, match="'count'"):
        shark.SharkRunner(model, (normal(3),), verify=False)
    assert model.count == 0


def test_a_written_input_may_not_overlap_another():
    x = np.ones(4, np.float32)
    runner = shark.SharkRunner(Function(lambda a, b: a.mul_(2) + b), (x[:2], x[2:]))
    assert runner(x[:2], x[2:]).tolist() == [3, 3]
    with pytest.raises(shark.InputError, match="shares memory"):
        runner(x[:2], x[1:3])
