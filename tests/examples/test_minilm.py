import re

import pytest
from support import cpu_entry, tiny_bert
from tokenizers import Tokenizer, models, pre_tokenizers

from shark.examples.shark_inference import minilm, minilm_tf, minilm_torch


@pytest.fixture
def folder(tmp_path):
    tiny_bert(1).save_pretrained(tmp_path)
    words = dict.fromkeys(["[PAD]", "[UNK]", *" ".join(minilm.SENTENCES).split()])
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_both_examples_print_the_same_similarities(folder, write_config, capsys):
    config = write_config(cpu_entry([8, 32, 64], match={"m": 16, "n": 64, "k": 64}))
    flags = [
        f"--model={folder}",
        "--sequence_length=16",
        f"--model_config_path={config}",
        "--num-iterations=2",
    ]
    tables = []
    for example in (minilm_tf, minilm_torch):
        assert example.main([*flags, f"--save_mlir={folder}/m.mlir", f"--save_vmfb={folder}/m.vmfb"]) == 0
        printed = capsys.readouterr().out
        assert "applied to 4 of 9 matmuls" in printed and "Latency at 16 tokens" in printed
        assert float(re.search(r"against the framework: (\S+)", printed)[1]) < 1e-5
        tables.append([line for line in printed.splitlines() if re.match(r"\d\. ", line)])
    assert tables[0] == tables[1] and len(tables[0]) == 4
    assert all((folder / name).stat().st_size for name in ("m.mlir", "m.vmfb", "m.irpa"))


def test_a_sequence_that_is_too_long(folder, capsys):
    assert minilm_tf.main([f"--model={folder}", "--sequence_length=513"]) == 1
    assert "at most 512 tokens" in capsys.readouterr().err
