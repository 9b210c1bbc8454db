import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from support import assert_close, bert_inputs, cpu_entry, normal, only_runtime, tiny_bert

import shark
from shark import compile_cache, iree_utils
from shark.runtime import cpu
from shark.targets import CPU_TARGETS

X = normal(6, 40)


@pytest.fixture
def saved(tmp_path, write_config):
    model = torch.nn.Linear(40, 50)
    runner = shark.SharkRunner(model, (X,), "cpu", write_config(cpu_entry([3, 32, 20], [3, 16, 1])))
    runner.save(tmp_path / "model.shark")
    return tmp_path / "model.shark", runner


def test_a_saved_model_runs_with_only_numpy_and_the_runtime(tmp_path):
    axes = {name: {1: "seq"} for name in bert_inputs()}
    runner, inputs = shark.SharkRunner(tiny_bert(1), bert_inputs(), dynamic_shapes=axes), bert_inputs(length=9)
    runner.save(tmp_path / "bert.shark")
    np.savez(tmp_path / "inputs.npz", **inputs)
    code = "import shark, numpy as np; y = shark.load('bert.shark')(**np.load('inputs.npz'))"
    code += "; np.savez('outputs.npz', y.last_hidden_state, y[1])"
    subprocess.run([sys.executable, "-c", only_runtime(code)], check=True, cwd=tmp_path)
    assert_close(dict(np.load(tmp_path / "outputs.npz")), runner.forward(inputs), tolerance=0)
    assert shark.load(tmp_path / "bert.shark").dispatches == runner.dispatches
    content = (tmp_path / "bert.shark").read_bytes()
    assert b"modeling_bert.py" in content and b"site-packages" not in content


def test_a_file_for_another_cpu_is_refused_and_can_be_built_again(tmp_path, write_config):
    model, config = torch.nn.Linear(40, 50), write_config(cpu_entry([3, 32, 20]))
    foreign = next(arch for arch, target in CPU_TARGETS.items() if not cpu.runs(target))
    shark.SharkRunner(model, (X,), "cpu", config, target=foreign, compile_only=True).save(tmp_path / "model.shark")
    with pytest.raises(shark.DeviceError, match=f"(?s)cannot run {foreign}.*SharkRunner"):
        shark.load(tmp_path / "model.shark")
    rebuilt = shark.SharkRunner(tmp_path / "model.shark")
    assert_close(rebuilt(X), model(torch.as_tensor(X)).detach())
    assert rebuilt.dispatches[0].source == "config" and rebuilt.dispatches[0].work_group_tile_sizes[2] == 20


def test_damage_anywhere_is_an_error_or_harmless(saved):
    path, runner = saved
    content, refused = path.read_bytes(), 0
    places = [*range(0, len(content), 97), *range(len(content) - 400, len(content))]
    for damaged in [b"", content[:-30], *(content[:i] + bytes([content[i] ^ 0x55]) + content[i + 1 :] for i in places)]:
        path.write_bytes(damaged)
        try:
            np.testing.assert_array_equal(shark.load(path)(X), runner(X))
        except shark.SharkError:
            refused += 1
    assert refused > len(places) / 2


def test_a_later_format_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.shark", "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format": "shark model", "version": 2}))
    with pytest.raises(shark.SharkError, match="Upgrade shark"):
        shark.load(tmp_path / "model.shark")


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    path, runner = saved
    before, files = path.read_bytes(), set(path.parent.iterdir())

    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "open", full)
    with pytest.raises(shark.SharkError, match="No space left"):
        runner.save(path)
    assert path.read_bytes() == before and set(path.parent.iterdir()) == files


@pytest.fixture
def compilations(monkeypatch):
    """Grows by one each time that the compiler starts."""
    started, find_tool = [], iree_utils.find_tool
    monkeypatch.setattr(iree_utils, "find_tool", lambda name: started.append(name) or find_tool(name))
    return started


def make_linear(framework):
    if framework == "torch":
        model = torch.nn.Linear(40, 8)
        return model, model(torch.as_tensor(X)).detach()
    import keras

    model = keras.Sequential([keras.Input((40,)), keras.layers.Dense(8, name="dense")], name="model")
    return model, model(X)


@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_a_second_build_skips_the_compiler_and_has_its_own_weights(compilations, framework):
    first, second = make_linear(framework), make_linear(framework)
    shark.SharkRunner(first[0], (X,))
    compilations.clear()
    shark.SharkRunner(first[0], (X,))
    assert not compilations
    assert_close(shark.SharkRunner(second[0], (X,), verify=False)(X), second[1])


def test_the_cache_tells_builds_apart_and_repairs_itself(compilations, write_config, tmp_path):
    model, expected = make_linear("torch")
    for options in (
        {},
        {"model_config_path": write_config(cpu_entry([2, 8, 9]))},
        {"target": "neon", "compile_only": True},
    ):
        compilations.clear()
        shark.SharkRunner(model, (X,), **options)
        assert compilations
    for entry in (tmp_path / "cache" / "compiled").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    for is_damaged in (True, False):
        compilations.clear()
        assert_close(shark.SharkRunner(model, (X,))(X), expected)
        assert bool(compilations) == is_damaged


def test_the_cache_is_bounded(monkeypatch, tmp_path):
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 3500)
    for number in range(10):
        compile_cache.store([b"%d" % number], bytes(1000))
    assert len(list((tmp_path / "cache" / "compiled").iterdir())) == 3
