"""Arrays of other libraries are read in place, through DLPack."""

import gc
import importlib.util
import sys
import types

import numpy as np
import pytest
from children import run
from foreign import Exporter, tensor
from support import (
    F32,
    OPTIONS,
    assert_same,
    every_type,
    everything,
    inputs,
    normal,
    options_for,
    peak_allocation,
    two_paths,
)
from views import IN_PLACE

import fastattn

needs_versioned = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="this NumPy has only legacy DLPack"
)


class LegacyExporter(Exporter):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class OnAGpu(Exporter):
    def __dlpack__(self, **keywords):
        raise BufferError("the data cannot be read from here")

    def __dlpack_device__(self):
        return 2, 0


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64():
        yield jax


def assert_every_array_may_be(convert, path, dtype):
    q, k, v = inputs(path, dtype)
    arguments = {"q": q, "k": k, "v": v, **options_for(OPTIONS, q, k)}
    arguments["key_mask"] = arguments["key_mask"].astype(np.int64)
    arguments["kv_lengths"] = arguments["kv_lengths"].astype(np.int32)
    foreign = {name: convert(x) for name, x in arguments.items() if isinstance(x, np.ndarray)}
    got = everything(**arguments | foreign)
    assert all(type(x) is np.ndarray for x in got)
    assert_same(got, everything(**arguments))


def assert_not_copied(convert, dtype):
    q, k, v = inputs(dtype=dtype, L=1, S=4096)
    arrays = [convert(x) for x in (q, k, v)]
    fastattn.attention(*arrays)
    assert peak_allocation(lambda: fastattn.attention(*arrays)) < k.nbytes / 4


@two_paths
@pytest.mark.parametrize("exporter", [Exporter, LegacyExporter])
def test_any_exporter(exporter, path):
    assert_every_array_may_be(exporter, path, F32)
    assert_not_copied(exporter, F32)


@pytest.mark.parametrize(
    "view", [pytest.param(n, marks=[needs_versioned] * (n == "read-only")) for n in IN_PLACE]
)
def test_any_strides(view):
    arrays = [IN_PLACE[view](x) for x in inputs()]
    assert_same(fastattn.attention(*map(Exporter, arrays)), fastattn.attention(*arrays))


@pytest.mark.parametrize("exporter", [Exporter, LegacyExporter])
def test_each_export_is_released_once(exporter):
    x = normal(5, 8)
    held = exporter(x)
    before = sys.getrefcount(x)
    everything(held, held, held)
    with pytest.raises(ValueError, match="bias"):
        fastattn.attention(held, held, held, bias=held)
    gc.collect()
    assert sys.getrefcount(x) == before


def test_a_pullback_keeps_its_exports():
    out, pullback = fastattn.attention_vjp(*map(Exporter, inputs()))
    gc.collect()
    junk = [np.full_like(x, np.nan) for x in inputs() * 2]
    assert_same(pullback(Exporter(out)), fastattn.attention_vjp(*inputs())[1](out))
    del junk


def test_the_other_functions_take_exporters():
    def results(convert):
        x, lse = convert(normal(6, 2, 8)), convert(normal(6, 2))
        cache = fastattn.KVCache(2, 1, 20)
        q, k, v = map(convert, inputs(L=5, S=5))
        cache.append(k, v, convert(np.array([5, 3])))
        cache.reorder(convert(np.array([1, 0])))
        return [
            fastattn.attention_varlen(x, x, x, convert(np.int32([0, 2, 6]))),
            fastattn.attention_weights(q, k, rows=convert(np.array([4, 1]))),
            *fastattn.merge_states([x, x], [lse, lse]),
            cache.attend(q),
        ]

    assert_same(results(Exporter), results(np.asarray))


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
@pytest.mark.parametrize(
    ("convert", "remedy"),
    [(OnAGpu, r"\.cpu\(\)"), (lambda x: tensor(x).requires_grad_(), r"fastattn\.torch")],
    ids=["on a GPU", "needs gradients"],
)
def test_a_refusal_names_its_remedy(convert, remedy, name):
    if convert is not OnAGpu:
        pytest.importorskip("torch")
    arguments = {name: normal(4, 4) for name in ("q", "k", "v", "bias")} | {"sinks": normal(1)}
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b.*{remedy}"):
        fastattn.attention(**arguments | {name: convert(arguments[name])})


def test_an_exporter_of_something_else_is_refused():
    class Broken(Exporter):
        def __dlpack__(self, **keywords):
            return self.array

    x = normal(4, 4)
    for k in (Broken(x), Exporter(x.astype(np.complex64))):
        with pytest.raises((TypeError, ValueError), match=r"\bk\b"):
            fastattn.attention(x, k, x)


@every_type
@two_paths
def test_pytorch_tensors(path, dtype, torch):
    assert_every_array_may_be(tensor, path, dtype)


@every_type
def test_pytorch_views_are_not_copied(dtype, torch):
    assert_not_copied(lambda x: tensor(x).mT.contiguous().mT, dtype)
    # A copy of this, by either library, would take terabytes.
    q, k, v = (tensor(x) for x in inputs(dtype=dtype, L=1, S=1))
    k, v = (x.expand(2, 1, 2**36, 20) for x in (k, v))
    want = fastattn.attention(q, k[:, :, :3], v[:, :, :3])
    assert_same(fastattn.attention(q, k, v, kv_lengths=3), want)


def test_pytorch_views_with_offsets(torch):
    fused = torch.from_numpy(normal(2, 9, 3, 4, 8))[:, 2:]
    arrays = [x.transpose(1, 2) for x in fused.unbind(2)]
    assert_same(fastattn.attention(*arrays), fastattn.attention(*(x.numpy() for x in arrays)))


@every_type
def test_out_may_be_a_tensor(dtype, torch):
    q, k, v = inputs(dtype=dtype)
    store = np.zeros_like(q)
    out = tensor(store)
    assert fastattn.attention(q, k, v, out=out) is out
    assert_same(store, fastattn.attention(q, k, v))
    with pytest.raises(ValueError, match="out"):
        fastattn.attention(store, k, v, out=out)


def test_empty_and_integer_tensors(torch):
    x = torch.arange(12).reshape(3, 4)
    assert_same(fastattn.attention(x, x, x), fastattn.attention(*[x.numpy()] * 3))
    assert_same(fastattn.attention(x, x[:0], x[:0]), np.zeros((3, 4)))


@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_a_lazily_negated_tensor_keeps_its_sign(name, torch):
    arguments = {name: normal(6, 6, seed=i) for i, name in enumerate(["q", "k", "v", "bias"])}
    x = torch.from_numpy(arguments[name])
    lazy = torch.complex(x, -x).conj().imag
    assert lazy.is_neg()
    assert_same(fastattn.attention(**arguments | {name: lazy}), fastattn.attention(**arguments))


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_causal_bias_is_refused(name, torch):
    from torch.nn.attention.bias import causal_lower_right

    x = normal(4, 4)
    with pytest.raises(TypeError, match=rf"\b{name}\b.*CausalBias"):
        fastattn.attention(x, x, x, **{name: causal_lower_right(4, 4)})


def test_tensors_without_plain_data_are_refused(torch):
    x = torch.ones(4, 4)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4, 4)
    for k in (x.to("meta"), x.to_sparse(), x.to(torch.float8_e4m3fn), x.cfloat(), fake):
        with pytest.raises((TypeError, ValueError), match=r"\bk\b"):
            fastattn.attention(x, k, x)


def test_frozen_parameters_and_inference_tensors(torch):
    x = normal(4, 4)
    frozen = torch.nn.Parameter(torch.from_numpy(x), requires_grad=False)
    with torch.inference_mode():
        inferred = torch.tensor(x)
    assert_same(fastattn.attention(frozen, inferred, frozen), fastattn.attention(x, x, x))


@every_type
def test_jax_arrays(dtype, jax):
    assert_every_array_may_be(jax.device_put, "many", dtype)
    assert_not_copied(jax.device_put, dtype)


def test_a_jax_array_is_never_written_to(jax):
    x, out = normal(4, 4), jax.device_put(np.zeros((4, 4), F32))
    with pytest.raises((TypeError, ValueError), match=r"\bout\b"):
        fastattn.attention(x, x, x, out=out)


@pytest.mark.parametrize("name", ["numpy.ma", "numpy.ma.core", "torch", "jax"])
def test_a_module_that_another_thread_is_still_importing(name, monkeypatch):
    q, k, v = inputs()
    want = fastattn.attention(q, k, v, kv_lengths=3)
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert_same(fastattn.attention(Exporter(q), k, v, kv_lengths=[3]), want)
    assert fastattn.KVCache(1, 1, 8, dtype=np.float16).dtype == "float16"


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_a_jax_array_on_two_devices():
    code = """
import fastattn, jax, numpy as np, pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

mesh = Mesh(np.array(jax.devices("cpu")), ("batch",))
for spec, dtype in ((PartitionSpec("batch"), "float32"), (PartitionSpec(), jax.numpy.bfloat16)):
    q = np.random.default_rng(0).normal(size=(2, 1, 5, 8)).astype(dtype)
    x, lengths = (jax.device_put(a, NamedSharding(mesh, spec)) for a in (q, np.array([5, 2])))
    assert len(x.devices()) == 2
    want = fastattn.attention(q, q, q, kv_lengths=[5, 2])
    assert (fastattn.attention(x, x, x, kv_lengths=lengths) == want).all()
    with pytest.raises(ValueError, match="out is read-only"):
        fastattn.attention(q, q, q, out=x)
"""
    run(code, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
