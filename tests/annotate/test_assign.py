import pytest
import torch
from support import bert_inputs, cpu_entry, in_tensorflow, matches_torch, normal, tiny_bert

import shark


def tuned(config, **options):
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Linear(64, 32))
    return matches_torch(model, normal(2, 12, 32), model_config_path=config, **options)


def settings(runner):
    return [
        (r.op, r.shape, r.entries, r.work_group_tile_sizes, r.vector_tile_sizes) for r in runner.dispatches if r.matmuls
    ]


def test_positional_entries_follow_the_model(write_config):
    runner = tuned(write_config(cpu_entry([8, 32, 16], [4, 16, 1]), cpu_entry([1, 6, 16, 64], [3, 16, 2])))
    assert settings(runner) == [
        ("matmul", "24x64x32", (0,), (8, 32, 16), (4, 16, 1)),
        ("matmul", "24x32x64", (1,), (6, 16, 64), (3, 16, 2)),
    ]


def test_the_entry_that_says_most_wins(write_config):
    runner = tuned(write_config(cpu_entry(match={"op": "matmul"}), cpu_entry(match={"op": "matmul", "k": 64})))
    assert [row.entries for row in runner.dispatches] == [(0,), (1,)]


def test_an_entry_that_matches_nothing_is_a_warning(write_config):
    with pytest.warns(shark.ConfigWarning, match=r"options\[1\]"):
        runner = tuned(write_config(cpu_entry(match={"k": 64}), cpu_entry(match={"k": 65})))
    assert [row.source for row in runner.dispatches] == ["untuned", "config"]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([cpu_entry(match={"k": 65})], "Nothing in the config applies.*24x64x32"),
        ([cpu_entry()] * 3, "3 positional entries.*2 matmuls"),
        ([cpu_entry(), cpu_entry(match={})], r"options\[1\].match"),
        ([cpu_entry(), cpu_entry(split_k=5)], r"options\[1\].split_k: 5 does not divide"),
        ([cpu_entry(work_group_sizes=[64, 2, 1])] * 2, r"options\[0\].work_group_sizes"),
        ([cpu_entry(pipeline_depth=4)] * 2, r"options\[0\].pipeline_depth"),
        ([{"pipeline": "GPU"}] * 2, r"options\[0\].pipeline: GPU does not run"),
        ([cpu_entry(match={"k": 32}), cpu_entry(match={"n": 64}, split_k=2)], r"options\[0\] also matches"),
    ],
)
def test_entries_that_cannot_apply_are_errors(write_config, entries, message):
    with pytest.raises(shark.ConfigError, match=message):
        tuned(write_config(*entries))


def test_a_file_for_another_kind_of_device(write_config):
    with pytest.raises(shark.ConfigError, match=r"target\.device is 'cuda'"):
        tuned(write_config(target={"device": "cuda"}))


def test_a_file_from_another_instruction_set_is_refitted(write_config, arch):
    entry = cpu_entry([24, 48, 32], [14, 48, 2], match={"op": "matmul"})
    runner = tuned(write_config(entry, target={"device": "cpu", "arch": "sve"}), target=arch)
    assert all(row.source == "config" and f"refitted to {arch}" in row.notes[0] for row in runner.dispatches)


@pytest.mark.parametrize("is_positional", [False, True])
def test_one_file_serves_tensorflow_and_pytorch(write_config, is_positional):
    projection, scores, mix, up, down, pooler = [
        cpu_entry([rows * 2, 32, 32], [rows, 16, 1], **({} if is_positional else {"match": match}))
        for rows, match in enumerate(
            [
                {"op": "matmul", "m": 24, "n": 64, "k": 64, "dtype": "f32"},
                {"op": "batch_matmul", "b": 2, "m": 24, "n": 24, "k": 32},
                {"op": "batch_matmul", "b": 2, "m": 24, "n": 32, "k": 24},
                {"op": "matmul", "m": 24, "n": 128, "k": 64},
                {"op": "matmul", "m": 24, "n": 64, "k": 128},
                {"op": "matmul", "m": 1, "n": 64, "k": 64},
            ],
            start=1,
        )
    ]
    layer = [projection, projection, scores, projection, mix, projection, up, down]
    config = write_config(*([*layer, *layer] if is_positional else [projection, scores, mix, up, down]), pooler)
    bert, inputs = tiny_bert(), bert_inputs(length=24)
    ours, theirs = (shark.SharkRunner(model, inputs, "cpu", config) for model in (bert, in_tensorflow(bert)))
    assert settings(ours) == settings(theirs)
    assert sum(row.matmuls for row in ours.dispatches if row.source == "config") == 17
    assert [row.vector_tile_sizes[0] for row in ours.dispatches if row.matmuls][:5] == [1, 2, 1, 4, 5]
    assert max(ours.relative_error, theirs.relative_error) < 1e-5
