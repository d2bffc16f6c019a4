"""Calls on sharded arrays, under a mesh, on another default device, and over batches of any size."""

import contextlib
import re

import headrace as hr
import jax
import numpy as np
import pytest
from headrace.backends.xla.devices import device_at_hand
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

X = np.random.default_rng(0).standard_normal((8, 128), np.float32)
has_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="GPU kernels take a newer JAX")


def mesh_of(kind=AxisType.Explicit):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,))


@pytest.mark.parametrize("kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize(
    "spec", [P("d"), *(pytest.param(each, marks=pytest.mark.thorough) for each in (P(), P(None, "d")))]
)
@pytest.mark.parametrize("options", [{"tile": {"rows": 3}}, {"shard": {"rows": 4}}])
def test_sharded_arrays(options, spec, is_set, kind):
    softmax, x = hr.jit(hr.load("softmax"), **options), jax.device_put(X, NamedSharding(mesh := mesh_of(kind), spec))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        assert jax.typeof(softmax(x)).sharding.spec == jax.typeof(x).sharding.spec
        np.testing.assert_allclose(softmax(x) + x, jax.nn.softmax(X) + X, 1e-5, 1e-6)
        if is_set:
            gradients = (jax.jit(jax.grad(lambda x, f=f: (f(x) * x).sum()))(x) for f in (softmax, jax.nn.softmax))
            np.testing.assert_allclose(*gradients, 1e-4, 1e-6)


def test_a_sharded_program_under_a_mesh():
    with jax.set_mesh(mesh_of()):
        np.testing.assert_allclose(hr.jit(hr.load("softmax"), shard={"rows": 4})(X), jax.nn.softmax(X), 1e-5)
        with pytest.raises(hr.Error, match="sharded over 2 devices, but is called on a mesh of 4"):
            hr.jit(hr.load("softmax"), shard={"rows": 2})(X)


@pytest.mark.thorough
@pytest.mark.parametrize("shard", [{"cols": 4}, {"rows": 2, "cols": 2}])
def test_collectives_go_along_the_callers_axes(shard):
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):
        result = hr.jit(hr.load("softmax"), shard=shard)(jax.device_put(X, P("b")))
    np.testing.assert_allclose(result, jax.nn.softmax(X), 1e-5)


def test_inside_shard_map():
    x = jax.device_put(X, NamedSharding(mesh := mesh_of(), P("d")))
    mapped = jax.shard_map(hr.jit(jax.nn.softmax, tile={"cols": 16}), mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    np.testing.assert_allclose(mapped(x), jax.nn.softmax(X), 1e-5)


def test_the_default_device_is_the_one_compiled_for():
    softmax, third = hr.jit(hr.load("softmax")), jax.devices()[2]
    assert softmax(X).devices() == {jax.devices()[0]}
    with jax.default_device(third):
        assert device_at_hand() == third and softmax(X).devices() == {third}
    with jax.default_device("cpu"):
        assert device_at_hand().platform == "cpu"


@has_mosaic
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_generated_kernel_lowers_for_sharded_arrays(kind):
    x = jax.device_put(X, NamedSharding(mesh_of(kind), P("d")))
    lowered = jax.jit(hr.jit(hr.load("softmax"), target="hopper")).trace(x).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


@has_mosaic
@pytest.mark.parametrize("batch", [(0,), (5,), (70001,), (300, 300), (3, 70001)])
def test_no_batch_is_too_large_for_a_grid(batch):
    mapped = hr.jit(hr.load("softmax"), target="hopper")
    for _ in batch:
        mapped = jax.vmap(mapped)
    traced = jax.jit(mapped).trace(given := jax.ShapeDtypeStruct((*batch, 8, 128), "float32"))
    traced.lower(lowering_platforms=("cuda",))
    grids = [list(map(int, each.split(", "))) for each in re.findall(r"grid=\(([\d, ]+)\)", str(traced.jaxpr))]
    assert traced.out_info.shape == given.shape and bool(grids) == all(batch)
    assert all(np.prod(each[:-1]) <= 65535 for each in grids)
