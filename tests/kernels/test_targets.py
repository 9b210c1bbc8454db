import struct

import pytest
import torch
from support import Function, assert_close, bert_inputs, cpu_entry, normal, tiny_bert

import shark
from shark.runtime import cpu
from shark.targets import CPU_TARGETS

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


@pytest.mark.parametrize("name", ["avx512", "avx2", "sse4", "neon"])
def test_every_instruction_set_compiles_and_runs_where_it_can(name):
    target = CPU_TARGETS[name]
    runner = shark.SharkRunner(tiny_bert(1), bert_inputs(), target=target.arch, compile_only=not cpu.runs(target))
    binary = runner.executable.binary
    assert struct.unpack_from("<H", binary, binary.index(b"\x7fELF") + 18)[0] == ELF_MACHINES[target.machine]
    assert f"vector<{target.lanes}xf32>" in runner.mlir
    if cpu.runs(target):
        assert runner.relative_error < 1e-5
    else:
        with pytest.raises(shark.DeviceError, match="compile_only"):
            runner.forward(bert_inputs())


INSTRUCTIONS = {"pmadd": ["pmadd"], "vnni": ["vpdpwssd", "vpdpbusd"], "bf16": ["dpbf16ps"]}


@pytest.mark.parametrize("target", CPU_TARGETS.values(), ids=CPU_TARGETS)
def test_narrow_formats_use_the_instructions_that_the_cpu_has(target, write_config):
    model, x = (
        Function(lambda x, *weights: [x @ w for w in weights], *(normal(64, n) for n in (5, 6, 7))),
        normal(2, 64),
    )
    config = write_config(*(cpu_entry(precision=name) for name in ("int16", "bf16", "int8")))
    runner = shark.SharkRunner(model, (x,), "cpu", config, target=target.arch, compile_only=not cpu.runs(target))
    for kind, names in INSTRUCTIONS.items():
        assert all((name in runner.mlir) == (kind in target.dots) for name in names)
    if cpu.runs(target):
        for actual, expected, error in zip(runner(x), model(torch.as_tensor(x)), (3e-4, 6e-3, 3e-2), strict=True):
            assert_close(actual, expected.detach(), error)


def test_code_for_another_cpu_is_refused():
    foreign = next(arch for arch, target in CPU_TARGETS.items() if not cpu.runs(target))
    with pytest.raises(shark.DeviceError, match=f"cannot run {foreign}"):
        shark.SharkRunner(object(), (), target=foreign)
