"""The IR of every example after every pass, for every target, so that a diff shows what a change does to it.

`pytest tests/golden --refresh-golden` rewrites the files.
"""

import itertools
from pathlib import Path

import headrace as hr
import pytest
from support import EXAMPLES

pytestmark = pytest.mark.sampled

TARGETS = {
    "cpu": {"target": "cpu"},
    "hopper": {"target": "hopper"},
    "tpu": {"target": "tpu"},
    "plasticine": {"backend": "rdu", "chip": "plasticine"},
    "sn40l": {"backend": "rdu", "chip": "sn40l"},
}
CASES = {name: (name, None, {}) for name in EXAMPLES} | {
    "llama": ("llama", None, {"donate": ("keys", "values")}),
    "attention_full": ("attention", "full", {}),
    "attention_large": ("attention", None, {"sizes": {"batch": 4, "head": 16, "seq": 4096, "dim": 128}}),
    "attention_sharded": ("attention", None, {"shard": {"kv": 4}}),
    "linear_gelu_large": ("linear_gelu", None, {"sizes": {"m": 8192, "k": 4096, "n": 8192}}),
}


def after_every_pass(example, entry, options):
    """A pass that changes nothing gets only its heading."""
    try:
        sections = hr.jit(hr.load(example, entry), **options).lower().ir("all").split("# ---- ")[1:]
    except hr.Error as error:
        return f"# {error.message}\n"
    bodies = [section.strip().split("\n")[3:] for section in sections]
    is_new = [True, *(one != other for one, other in itertools.pairwise(bodies))]
    texts = (each.strip() if new else each.split("\n")[0] for each, new in zip(sections, is_new, strict=True))
    return "".join(f"# ---- {text}\n\n" for text in texts)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "case", [pytest.param(each, marks=[pytest.mark.thorough] * (each == "llama")) for each in CASES]
)
def test_the_ir_is_as_it_was(case, target, request):
    example, entry, options = CASES[case]
    text, path = (
        after_every_pass(example, entry, options | TARGETS[target]),
        Path(__file__).parent / target / f"{case}.txt",
    )
    if request.config.getoption("--refresh-golden"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")
