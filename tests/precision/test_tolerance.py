import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Function, assert_close, cpu_entry, normal

import shark
from shark.cli import main
from shark.precision import choice
from shark.precision.choice import mix
from shark.tuning import tuner

SAMPLES = [(normal(8, 128, seed=seed),) for seed in range(8)]


@pytest.fixture(autouse=True)
def narrower_is_faster(monkeypatch):
    """Choices must not depend on this machine's timings."""
    seconds = {"": 1.0, "int16": 0.5, "bf16": 0.6, "int8": 0.25}
    monkeypatch.setattr(
        choice,
        "dispatch_seconds",
        lambda built, *_: [(row, seconds[row.precision] * row.matmuls) for row in built.dispatches],
    )


def uneven():
    """Two matmuls, of which the second hardly counts."""
    return Function(
        lambda x, a, b: (x @ a).sin() + x.flip(0) @ b * 1e-2, normal(128, 40) / 11, normal(128, 40, seed=1) / 11
    )


def formats(runner):
    return [row.precision for row in sorted(runner.dispatches, key=lambda row: row.indices) if row.matmuls]


def test_a_fragile_op_stays_wider_and_the_choice_is_reproducible(tmp_path):
    model, unseen = uneven(), normal(8, 128, seed=99)
    runner = shark.SharkRunner(model, SAMPLES[0], tolerance=np.float32(4e-3), calibration_inputs=SAMPLES)
    assert formats(runner) == ["int16", "int8"]
    assert_close(runner(unseen), model(torch.as_tensor(unseen)).detach(), 4e-3)
    assert f"{runner.relative_error:.1e}" in repr(runner.dispatches) and 1e-5 < runner.relative_error < 4e-3
    runner.save(tmp_path / "model.shark")
    runner.save_config(config := tmp_path / "config.json")
    for other in (shark.load(tmp_path / "model.shark"), shark.SharkRunner(model, SAMPLES[0], "cpu", config)):
        np.testing.assert_array_equal(other.forward((unseen,)), runner.forward((unseen,)))
        assert formats(other) == formats(runner)
    with pytest.raises(shark.VerificationError, match="tolerance is 1e-05"):
        shark.SharkRunner(model, SAMPLES[0], "cpu", config, tolerance=1e-5)
    config.write_text(config.read_text().replace("int16", "int8"))
    with pytest.raises(shark.VerificationError, match="choose them again"):
        shark.SharkRunner(model, SAMPLES[0], "cpu", config)


def test_a_sample_that_was_kept_back_can_refuse_a_format():
    weight = normal(128, 40)
    weight[1] = weight[0]
    cancelling = normal(8, 128)
    cancelling[:, :2] = 300, -300
    samples = [(cancelling,), *SAMPLES[1:5]]
    assert formats(
        shark.SharkRunner(Function(torch.matmul, weight), SAMPLES[0], tolerance=5e-4, calibration_inputs=samples)
    ) == [""]


def test_few_samples_give_a_warning_and_no_int8():
    with pytest.warns(shark.PrecisionWarning, match="calibration_inputs"):
        runner = shark.SharkRunner(uneven(), SAMPLES[0], tolerance=0.3, calibration_inputs=SAMPLES[:1] * 9)
    assert formats(runner) == ["int16", "int16"]


def test_a_tolerance_that_nothing_meets_gives_f32_and_keeps_the_config(write_config):
    config = write_config(cpu_entry(vector=[2, 16, 1], match={"k": 128}))
    runner = shark.SharkRunner(uneven(), SAMPLES[0], "cpu", config, tolerance=1e-7, calibration_inputs=SAMPLES)
    assert formats(runner) == ["", ""] and all(row.entries for row in runner.dispatches if row.matmuls)


@pytest.mark.filterwarnings("error::shark.ConfigWarning")
def test_with_dynamic_shapes_and_a_positional_config(write_config, tmp_path):
    model, samples = torch.nn.Linear(128, 40), [(normal(rows, 128),) for rows in (3, 9, 20, 1)]
    options = {"dynamic_shapes": ({0: "rows"},), "tolerance": 2e-3, "calibration_inputs": samples}
    runner = shark.SharkRunner(model, SAMPLES[0], "cpu", write_config(cpu_entry()), **options)
    assert_close(runner(x := torch.as_tensor(normal(77, 128))), model(x).detach(), 2e-3)
    runner.save_config(config := tmp_path / "config.json")
    assert formats(runner) == formats(shark.SharkRunner(model, SAMPLES[0], "cpu", config)) == ["int16"]


def test_tuning_keeps_the_formats(monkeypatch, tmp_path):
    everything = tuner.candidates
    monkeypatch.setattr(tuner, "candidates", lambda *arguments: everything(*arguments)[:2])
    # Whatever the timings say, the last candidate wins.
    monkeypatch.setattr(tuner.standings.Standing, "winner", lambda self, _: self.trials[-1])
    monkeypatch.setattr(tuner.standings, "judge", lambda config, *rest: tuner.TuningResult(config, None, "", rest[1]))
    output, options = tmp_path / "config.json", {"tolerance": 4e-3, "calibration_inputs": SAMPLES, "progress": False}
    shark.tune(uneven(), SAMPLES[0], budget_s=300, output=output, **options)
    assert formats(shark.SharkRunner(uneven(), SAMPLES[0], "cpu", output)) == ["int16", "int8"]
    assert all(entry["vector_tile_sizes"] for entry in json.loads(output.read_text())["options"])


def test_on_the_command_line(tmp_path, capsys):
    torch.export.save(torch.export.export(torch.nn.Linear(128, 40), (torch.ones(8, 128),)), tmp_path / "model.pt2")
    files = [str(tmp_path / f"{number}.npy") for number in range(4)]
    for file, (x,) in zip(files, SAMPLES, strict=False):
        np.save(file, x)
    arguments = [str(tmp_path / "model.pt2"), files[0], "-o", str(tmp_path / "model.shark"), "--tolerance=2e-3"]
    assert main(["compile", *arguments, "--calibration_inputs", *files[1:]]) == 0
    assert "int16" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"tolerance": bad}, "relative error from 0") for bad in (-1, 2, np.nan, "1%", True)),
        ({"calibration_inputs": SAMPLES}, "Give a tolerance"),
        ({"tolerance": 0.1, "compile_only": True}, "running the model"),
        ({"tolerance": 0.1, "calibration_inputs": SAMPLES[0][0]}, "must be a list"),
        ({"tolerance": 0.1, "calibration_inputs": [SAMPLES[0], (normal(2, 2),)]}, r"calibration_inputs\[1\]"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(shark.SharkError, match=message):
        shark.SharkRunner(torch.nn.Linear(128, 4), SAMPLES[0], **options)


@given(st.lists(st.tuples(st.floats(0.1, 1), st.floats(0, 1)), max_size=8), st.floats(0, 20))
def test_a_mix_stays_within_its_budget_and_leaves_no_room(ops, allowed):
    gains = {name: {(i,): gain * n for i, (gain, _) in enumerate(ops)} for name, n in (("int16", 1), ("int8", 2))}
    costs = {name: {(i,): cost * n for i, (_, cost) in enumerate(ops)} for name, n in (("int16", 1), ("int8", 9))}
    chosen = mix(gains, costs, allowed)
    left = allowed - sum(costs[name][key] for key, name in chosen.items())
    assert left > -1e-9 and all(cost > left - 1e-9 for key, cost in costs["int16"].items() if key not in chosen)


def test_a_config_is_checked_against_the_f32_build_where_there_is_no_framework(write_config, tmp_path):
    shark.SharkRunner(uneven(), SAMPLES[0]).save(path := tmp_path / "model.shark")
    with pytest.raises(shark.VerificationError, match="tolerance is 1e-05"):
        shark.SharkRunner(path, SAMPLES[0], "cpu", write_config(cpu_entry(match={}, precision="int8")), tolerance=1e-5)
