"""Chip files and settings: what loads, and what each mistake is told."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
from headrace.backends.rdu import chip as chip_file
from headrace.backends.rdu.chip import KEY_TYPES, PRESETS, load_chip
from headrace.ir.errors import Error

HEAD = 'version = 1\nbase = "plasticine"\n'


def preset_text(name):
    return Path(chip_file.__file__).with_name(f"{name}.toml").read_text(encoding="utf-8")


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "mine.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def refusal(*arguments):
    with pytest.raises(Error) as caught:
        load_chip(*arguments)
    return caught.value


def test_the_presets_give_the_published_totals():
    small, large = load_chip("plasticine"), load_chip("sn40l")
    for chip, teraflops in ((small, 12.3), (large, 638)):
        peak = 2 * chip.pcu.count * chip.pcu.lanes * chip.pcu.stages * chip.clock_ghz / 1000
        assert peak == pytest.approx(teraflops, rel=0.005)
    assert (small.dram.peak_bytes_per_second, large.dram.peak_bytes_per_second) == (51.2e9, 1.6e12)
    assert (small.pmu.capacity_bytes, large.pmu.capacity_bytes) == (2**18, 2**19)


@pytest.mark.parametrize("name", PRESETS)
def test_every_figure_says_where_it_comes_from(name):
    for line in preset_text(name).splitlines():
        if re.match(r"(?!version|name)\w+ =", line):
            assert re.search(r"# (source|DRAMsim3|derived|second-hand|assumed)", line), line


def test_every_key_is_documented():
    page = (Path(__file__).parents[3] / "docs" / "chips.md").read_text(encoding="utf-8")
    assert [key for key in KEY_TYPES if f"`{key}`" not in page] == []


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("key", ["pcu.count", "pmu.banks", "network.links", "network.link_words", "dram.channels"])
def test_a_resource_can_be_halved_alone(name, key):
    chip, (table, field) = load_chip(name), key.split(".")
    half = getattr(getattr(chip, table), field) // 2
    expected = dataclasses.replace(chip, **{table: dataclasses.replace(getattr(chip, table), **{field: half})})
    assert load_chip(name, {key: half}) == load_chip(chip, {key: str(half)}) == expected


def test_settings_are_converted_by_their_field():
    changes = {"pcu.systolic": "True", "clock_ghz": 2, "launch_cycles": "1e4", "name": "7", "pcu.lanes": np.int32(8)}
    chip = load_chip("plasticine", changes)
    values = (chip.pcu.systolic, chip.clock_ghz, chip.launch_cycles, chip.name, chip.pcu.lanes)
    assert repr(values) == "(True, 2.0, 10000, '7', 8)"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_gives_only_what_differs_from_its_base(write, encoding, line_end):
    path = write((HEAD + "[dram]  # café\nchannels = 3\n").replace("\n", line_end).encode(encoding))
    assert load_chip(path) == load_chip(str(path)) == load_chip("plasticine", {"name": "mine", "dram.channels": 3})
    assert load_chip(path, {"dram.channels": 5}).dram.channels == 5


def test_a_file_may_stand_alone(write):
    assert load_chip(write(preset_text("sn40l"))) == load_chip("sn40l")
    assert "has no 'pcu.lanes'" in str(refusal(write(preset_text("sn40l").replace("\nlanes", "\n# lanes"))))


@pytest.mark.parametrize(
    "text, line, words",
    [
        (HEAD + "[dram]\nchanels = 2", 4, "did you mean 'dram.channels'?"),
        (HEAD + "[drum]\nchannels = 2", 3, "did you mean 'dram'?"),
        (HEAD + "lanes = 8", 3, "did you mean 'pcu.lanes'?"),
        (HEAD + "dram = 2", 3, "'dram' is a table"),
        (HEAD + "[[dram]]", 3, "'dram' is a table"),
        (HEAD + "pcu = { lanes = 0 }", 3, "'pcu.lanes' must be between 1 and"),
        (HEAD + "\npcu.lanes = '8'", 4, "'pcu.lanes' must be a whole number, not '8'"),
        (HEAD + "pcu.lanes = true", 3, "must be a whole number, not true"),
        (HEAD + "pcu.lanes = 2.5", 3, "must be a whole number, not 2.5"),
        (HEAD + "pcu.lanes = [8]", 3, "must be a whole number, not [8]"),
        (HEAD + "pcu.systolic = 1", 3, "must be true or false"),
        (HEAD + "clock_ghz = nan", 3, "'clock_ghz' must be between"),
        (HEAD + "clock_ghz = " + "9" * 400, 3, "'clock_ghz' must be between"),
        (HEAD + "grid.rows = 1_000_000", 3, "'grid.rows' must be between"),
        (HEAD + "pcu.count = 65", 3, "has room for 64"),
        (HEAD + "[grid]\nrows = 4", 4, "'pcu.count' is 64"),
        (HEAD + "dram.row_bytes = 1000", 3, "must be a multiple of 'dram.burst_bytes'"),
        (HEAD + "dram.t_refi = 208", 3, "must be less than 'dram.t_refi'"),
        (HEAD + "[dram\n", 3, "not valid TOML"),
        (HEAD + "name = ", 3, "not valid TOML"),
        (HEAD + "a." * 600 + "a = 1", 3, "over 1,000 characters"),
        (HEAD + "name = " + "[\n" * 5000, 1, "chip file is"),
        ("", 1, "has no 'version'"),
        ("\nversion = 2", 2, "only version 1"),
        ("version = true", 1, "must be a number, not true"),
        ('version = "1"', 1, "must be a number, not text in quotes"),
        ("version = 1.0", 1, "must be a number with no decimal point, not 1.0"),
        ("version = [1]", 1, "write version = 1"),
        ("version = 2025-01-01", 1, "write version = 1"),
        ("\n[version]\nmajor = 1", 2, "write version = 1"),
        ("version = 1\nbase = 'plastcine'", 2, "did you mean 'plasticine'?"),
        ("version = 1\nbase = []", 2, "must name a preset"),
        ("version = 1", 1, "has no 'clock_ghz'"),
        (b"version = 1\n\xff", 2, "not valid UTF-8"),
        (b"#" * (2**20 + 1), 1, "limit of 1 MB"),
    ],
    ids=lambda value: repr(value)[-32:],
)
def test_a_mistake_in_a_file_is_named_at_its_line(write, text, line, words):
    error = refusal(write(text))
    assert words in str(error)
    assert (Path(error.span.source.name).name, error.span.line) == ("mine.toml", line)


@pytest.mark.parametrize(
    "arguments, words",
    [
        (("SN40",), "did you mean 'sn40l'?"),
        (("tpu",), "the presets are plasticine and sn40l"),
        (("absent.toml",), "no such file"),
        ((Path(__file__).parent,), "is a directory"),
        ((4,), "a chip is a preset's name"),
        (("plasticine", ["dram.channels=1"]), "are a mapping"),
        (("plasticine", {"dram.chanels": 1}), "did you mean 'dram.channels'?"),
        (("plasticine", {"dram": {"channels": 1}}), "'dram' is a table"),
        (("plasticine", {1: 1}), "unknown chip key '1'"),
        (("plasticine", {"dram.channels": "many"}), "must be a whole number, not 'many'"),
        (("plasticine", {"dram.channels": None}), "must be a whole number"),
        (("plasticine", {"dram.channels": "inf"}), "must be between"),
        (("plasticine", {"dram.channels": 10**5000}), "must be between"),
        (("plasticine", {"pcu.systolic": "maybe"}), "must be true or false"),
        (("plasticine", {"pmu.bank_bytes": 1001}), "multiple of a word's 4 bytes"),
        ((dataclasses.replace(load_chip("plasticine"), clock_ghz=0),), "'clock_ghz' must be between"),
    ],
)
def test_a_wrong_call_is_named(arguments, words):
    assert words in str(refusal(*arguments))
