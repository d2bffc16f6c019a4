"""Gradients from JAX, and from the command line."""

import headrace as hr
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from headrace.backends.xla.executable import Compiled
from jax.sharding import PartitionSpec
from support import headrace

pytestmark = pytest.mark.sampled

LAYER = """axis r = 4, c = 6
def layer(x: f32[r, c], w: f32[c], shift: i32 = 1) -> (f32[r, c], f32[r], i32[r]):
    return softmax(x * w, c) * shift, log(sum(x, c)), Reduce(argmax, x, c)
"""
X, W, WEIGHTS = (
    np.random.default_rng(seed).standard_normal(shape, np.float32) for seed, shape in enumerate([(4, 6), 6, 6])
)


def plain(x, w):
    return (jax.nn.softmax(x * w),)


def loss_of(layer):
    return lambda x, w: jnp.sum(layer(x, w)[0] * WEIGHTS)


def in_a_scan(loss):
    return lambda x, w: jax.lax.scan(
        lambda total, each: (total + loss(each, w * total), None), 1.0, jnp.stack([x, -x])
    )[0]


def in_a_shard_map(loss):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    specs = {"in_specs": (PartitionSpec("rows"), PartitionSpec()), "out_specs": PartitionSpec()}
    return jax.shard_map(lambda x, w: jax.lax.psum(loss(x, w), "rows"), mesh=mesh, **specs)


WRAPPINGS = {
    "alone": lambda loss: loss,
    "jit": jax.jit,
    "vmap": lambda loss: lambda x, w: jax.vmap(loss, (0, None))(jnp.stack([x, -x]), w).sum(),
    "checkpoint": jax.checkpoint,
    "scan": in_a_scan,
    "shard_map": in_a_shard_map,
    "grad": lambda loss: lambda x, w: jnp.sum(jax.grad(loss)(x, w) ** 2),
}


def assert_same_gradients(layer, wrap=lambda loss: loss):
    ours, theirs = (jax.grad(wrap(loss_of(each)), (0, 1))(jnp.asarray(X), jnp.asarray(W)) for each in (layer, plain))
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, rtol=2e-4, atol=1e-6)


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_jax_differentiates_through_a_function(wrapping):
    """The second result, which is NaN in some rows, is not used and must leave no trace."""
    if wrapping == "shard_map" and jax.device_count() < 2:
        pytest.skip("needs two devices")
    assert_same_gradients(hr.jit(hr.parse(LAYER), tile={"r": 1, "c": 4}), WRAPPINGS[wrapping])


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{"fuse": False}, {}, {"donate": "x"}, {"shard": {"c": 2}}], ids=str)
def test_the_backward_pass_has_the_same_options(options):
    if "shard" in options and jax.device_count() < 2:
        pytest.skip("needs two devices")
    assert_same_gradients(hr.jit(hr.parse(LAYER), **options))


def test_a_gradient_has_the_type_of_the_argument():
    softmax = hr.jit(hr.load("softmax"), types={"x": "bf16"})
    for dtype in (jnp.float32, jnp.bfloat16):
        gradient = jax.grad(lambda x: softmax(x)[0, 0])(jnp.ones((1, 2), dtype))
        assert (gradient.dtype, gradient.tolist()) == (dtype, [[0.25, -0.25]])


def test_forward_mode_is_refused():
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(hr.jit(hr.load("softmax")), [X], [X])


@pytest.mark.thorough
def test_every_command_takes_the_gradient(tmp_path):
    line = "attention --grad --wrt k,v --size seq=32 --size head=1"
    assert "input d_out0" in (shown := headrace(f"show {line}")) and "out2" not in shown
    assert "'causal_grad'" in headrace(f"explain {line}")
    assert "cycles" in headrace(f"compare {line} --backend rdu")
    headrace(f"run {line} --check --output {tmp_path}/d.npz")
    headrace(f"draw {line} -o {tmp_path}/d.dot")
    assert list(np.load(tmp_path / "d.npz")) == ["out0", "out1"] and "d_out0" in (tmp_path / "d.dot").read_text()
    assert "add --grad" in headrace("show attention --wrt k", status=2)


def test_what_is_compiled_on_trial_is_what_a_call_runs(monkeypatch):
    """On a GPU, the first call would otherwise take twice as long."""
    tried, build = [], Compiled.__init__

    def recording(self, *arguments):
        build(self, *arguments)
        tried.append(self.jitted)

    monkeypatch.setattr(Compiled, "__init__", recording)
    assert hr.jit(hr.load("softmax")).lower()._compilation.executable.jitted is tried[-1]
