import struct

import pytest
from support import bert_inputs, tiny_bert

import shark
from shark.runtime import cpu
from shark.targets import CPU_TARGETS

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


@pytest.mark.parametrize("target", CPU_TARGETS.values(), ids=CPU_TARGETS)
def test_every_instruction_set_compiles_and_runs_where_it_can(target):
    runner = shark.SharkRunner(tiny_bert(1), bert_inputs(), target=target.arch, compile_only=not cpu.runs(target))
    binary = runner.executable.binary
    assert struct.unpack_from("<H", binary, binary.index(b"\x7fELF") + 18)[0] == ELF_MACHINES[target.machine]
    assert f"vector<{target.lanes}xf32>" in runner.mlir
    if cpu.runs(target):
        assert runner.relative_error < 1e-5
    else:
        with pytest.raises(shark.DeviceError, match="compile_only"):
            runner.forward(bert_inputs())


def test_code_for_another_cpu_is_refused():
    foreign = next(arch for arch, target in CPU_TARGETS.items() if not cpu.runs(target))
    with pytest.raises(shark.DeviceError, match=f"cannot run {foreign}"):
        shark.SharkRunner(object(), (), target=foreign)
