import json

import pytest
from support import cpu_entry

import shark
from shark.annotate.reading import read_config
from shark.json_files import MAX_BYTES

CLEAN = json.dumps({"version": 1, "options": [cpu_entry([8, 16, 32], match={"m": 4})]}, indent=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_notepad_and_powershell_read_like_clean_ones(tmp_path, encoding):
    (tmp_path / "clean.json").write_text(CLEAN)
    (tmp_path / "windows.json").write_text(CLEAN, encoding=encoding, newline="\r\n")
    assert read_config(tmp_path / "windows.json") == read_config(tmp_path / "clean.json")
    assert read_config(tmp_path / "windows.json").options[0].work_group_tile_sizes == [8, 16, 32]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"options": [\n  {"pipeline": "CPU",}\n]}', "line 2, column 2[12]"),
        (
            CLEAN.replace("work_group_tile", "workgroup_tile"),
            r"options\[0\].workgroup_tile_sizes.*mean 'work_group_tile_sizes'",
        ),
        (CLEAN.replace('"m"', '"M"'), r"options\[0\].match.M.*mean 'm'"),
        (CLEAN.replace("options", "option"), "mean 'options'"),
        (CLEAN.replace("CPU", "CPUs"), r"options\[0\].pipeline.*mean 'CPU'"),
        (CLEAN.replace("16", "0"), r"work_group_tile_sizes\[1\].*not 0"),
        (CLEAN.replace("16", "-16"), "not -16"),
        (CLEAN.replace("16", "true"), "not True"),
        (CLEAN.replace("16", "1.5"), r"not 1\.5"),
        (CLEAN.replace("16", "9" * 12), "less than or equal"),
        (CLEAN.replace("16", "9" * 5000), "thousands of digits"),
        (CLEAN.replace('"version": 1', '"version": 2'), "Upgrade shark"),
        (CLEAN.replace('"m": 4', '"m": 4, "m": 5'), "'m' twice"),
        ("[]", "must hold an object"),
        ("", "line 1, column 1"),
        ("[" * 100_000, "nested more than"),
        (" " * (MAX_BYTES + 1), "larger than"),
    ],
    ids=lambda text: text[-30:],
)
def test_faults_are_named(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(shark.ConfigError, match=message):
        read_config(tmp_path / "config.json")


def test_a_missing_file(tmp_path):
    with pytest.raises(shark.ConfigError, match="No such file"):
        read_config(tmp_path / "absent.json")


def test_a_shipped_config_is_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_config("tuned_configs/minilm_cpu_config.json").target.device == "cpu"


def test_whole_floats_and_any_case_of_a_pipeline_read_like_the_clean_file(write_config):
    clean = read_config(write_config({"pipeline": "CPU", "match": {"m": 64}, "split_k": 2}))
    typed = read_config(write_config({"pipeline": " cpu", "match": {"m": 64.0}, "split_k": 2.0}))
    assert typed.to_json() == clean.to_json()
