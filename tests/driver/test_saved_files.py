"""Files and arrays as people really save them give the same result as clean ones, or a message that names the cause."""

import dataclasses
import functools
import pickle
import unicodedata
import zipfile
from pathlib import Path

import headrace as hr
import numpy as np
import pytest
from headrace.driver.cli.input_files import read_inputs
from safetensors.numpy import save_file

PROGRAM = """# Température
axis côté = 2, n = 3

def déplacé(été: f32[côté, n], µ: f32 = 1) -> f32[côté, n]:
    for i in n:
        été = été - µ
    return été * -2
"""
CHIP = """version = 1  # Température
base = "plasticine"
name = "déplacé"

[dram]
    channels = 2
    clock_ns = 25e-1
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)
EXPECTED = ((X - 3) * -2).tolist()
SUFFIXES = [".hr", ".hrir", ".toml"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def decomposed(text):
    return unicodedata.normalize("NFD", text)


@functools.cache
def clean(suffix):
    if suffix == ".hrir":
        return "# Température\n" + hr.jit(hr.parse(PROGRAM), target="cpu").lower().ir()
    return CHIP if suffix == ".toml" else PROGRAM


def meaning(path):
    if Path(path).suffix == ".toml":
        return dataclasses.asdict(hr.load_chip(path))
    return hr.jit(hr.load(path, entry="déplacé"), target="cpu").lower().ir()


@functools.cache
def clean_meaning(suffix):
    Path(f"clean{suffix}").write_text(clean(suffix), encoding="utf-8")
    return meaning(f"clean{suffix}")


HARMLESS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace("  ", "\t").replace(" = ", "\t=\t").encode(),
    "Notepad's Unicode": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "decomposed accents": lambda text: decomposed(text).encode(),
    "some decomposed accents": lambda text: text.replace("é", "e\u0301", 3).encode(),
    "non-breaking spaces": lambda text: text.replace(" ", "\u00a0").encode(),
    "narrow spaces": lambda text: text.replace(" = ", "\u202f=\u2009").encode(),
    "trailing spaces": lambda text: text.replace("\n", " \t\n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "typeset comment": lambda text: text.replace("Température", "\u201ca \u2212 b\u201d\u2028\u200b").encode(),
}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("way", HARMLESS)
def test_how_a_file_is_saved_changes_nothing(way, suffix):
    Path(f"saved{suffix}").write_bytes(HARMLESS[way](clean(suffix)))
    assert meaning(f"saved{suffix}") == clean_meaning(suffix)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda text: text.encode("cp1252", errors="replace"), ":1:.*Windows-1252"),
        (lambda text: text.encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        (lambda text: ("{\\rtf1\\ansi " + text).encode(), "rich text"),
        (lambda text: text.replace("-", "\u2212").encode(), "(?s)minus sign.* write -"),
        (lambda text: text.replace("-", "\u2013").encode(), "(?s)en dash.* write -"),
        (lambda text: text.replace("= 2", "= \u201c2\u201d").encode(), '(?s)double quotation mark.* write "'),
        (lambda text: text.replace("= 2", "\uff1d 2").encode(), "(?s)fullwidth equals sign.* write ="),
        (lambda text: text.replace("= 2", "= 2\u200b").encode(), "zero width space"),
        (lambda text: (text + "\ufeff").encode(), "U\\+FEFF"),
        (lambda text: text.replace("\n  ", "\v  ").encode(), "line break"),
    ],
    ids=["ANSI", "no mark", "RTF", "minus", "dash", "curly quotes", "wide", "invisible", "joined", "soft line break"],
)
def test_what_cannot_be_read_is_named(save, cause, suffix):
    Path(f"saved{suffix}").write_bytes(save(clean(suffix)))
    with pytest.raises(hr.Error, match=cause):
        meaning(f"saved{suffix}")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_path_is_found_however_its_accents_are_spelt(suffix):
    Path(decomposed("Mes études")).mkdir()
    Path(decomposed("Mes études"), f"été{suffix}").write_text(clean(suffix), encoding="utf-8")
    typed = f"Mes études/été{suffix}"
    assert meaning(typed) == meaning(decomposed(typed)) == clean_meaning(suffix)


def test_a_name_is_found_however_it_is_spelt():
    program, axis, x = hr.parse(PROGRAM), decomposed("côté"), decomposed("été")
    assert hr.jit(program, backend="numpy")(**{x: X, "\u00b5": 2}).tolist() == ((X - 6) * -2).tolist()
    assert hr.jit(program, tile={axis: 1}, donate=x).lower().kernels[0].tiles["côté"] == 1
    with pytest.raises(hr.Error, match="axis 'côté' is 2"):
        hr.jit(program, sizes={axis: 5})(X)


LAYOUTS = {
    "Fortran order": np.asfortranarray(X),
    "big-endian": X.astype(">f4"),
    "float64": X.astype(np.float64),
    "all three": np.asfortranarray(X.astype(">f8")),
    "big-endian integers": X.astype(">i8"),
}


@pytest.fixture(scope="module", params=["numpy", "xla", "rdu"])
def function(request):
    return hr.jit(hr.parse(PROGRAM), backend=request.param)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_in_any_layout(layout, function):
    array, name = LAYOUTS[layout], decomposed("été")
    np.save(f"{name}.npy", array)
    np.savez_compressed("x.npz", **{name: array})
    # That format is always little-endian and in row-major order.
    save_file({name: np.ascontiguousarray(array, array.dtype.newbyteorder("<"))}, "données.safetensors")
    assert function(array).tolist() == EXPECTED
    for flag in ("été=été.npy", "x.npz", "été=x.npz", "données.safetensors"):
        assert function(**read_inputs(hr.parse(PROGRAM), [flag])).tolist() == EXPECTED


def test_a_masked_array_is_not_read_without_its_mask(function):
    with pytest.raises(hr.Error, match="mask would be lost"):
        function(np.ma.masked_less(X, 2))


class LeavesATrace:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("name", ["objects.npy", "field.npy", "objects.npz", "dumped.npy", "torch.pt"])
def test_a_pickle_is_refused_and_never_run(name):
    objects = np.array([LeavesATrace()])
    np.save("objects.npy", objects)
    np.save("field.npy", objects.astype([("inner", object)]))
    np.savez("objects.npz", été=X, other=objects)
    objects.dump("dumped.npy")
    with zipfile.ZipFile("torch.pt", "w") as archive:
        archive.writestr("torch/data.pkl", pickle.dumps(objects))
    with pytest.raises(hr.Error, match=f"'{name}' holds a pickle"):
        read_inputs(hr.parse(PROGRAM), [f"été={name}"])
    assert not Path("unpickled").exists()
