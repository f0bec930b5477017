"""The kinds of array that go in, and what comes out."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import assert_close, needs_torch, random_floats
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw


class Exporter:
    """Nothing but the DLPack protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64]
)
def test_tensors_and_exporters_are_used_in_place(dtype):
    source = torch.arange(12.0).reshape(3, 4).to(dtype).T
    result = tw.contiguous(source)
    assert (type(result), result.dtype, result.is_contiguous()) == (torch.Tensor, dtype, True)
    expected = source.contiguous().view(torch.uint8).numpy().tobytes()
    assert result.view(torch.uint8).numpy().tobytes() == expected
    needs_torch("exports float8, and writeable memory, through DLPack")
    exported = tw.contiguous(Exporter(source))
    assert (exported.dtype.name, exported.tobytes()) == (str(dtype).removeprefix("torch."), expected)
    destination = torch.zeros(4, 3).to(dtype)
    tw.copy(Exporter(destination), source)
    assert destination.view(torch.uint8).numpy().tobytes() == expected


def test_the_result_is_of_the_first_arrays_kind():
    array, tensor = np.ones((2, 2), np.float32), torch.ones(2, 2)
    assert type(tw.matmul(array, tensor)) is np.ndarray
    assert type(tw.matmul(tensor, array)) is torch.Tensor
    assert [type(x) for x in tw.fuse(lambda x, y: (x + y, y))(tensor, array)] == [torch.Tensor] * 2
    assert tw.softmax([0.0, 0.0]).tolist() == [0.5, 0.5]


def test_unaligned_arrays():
    x = np.ndarray((5, 33), np.float32, bytearray(1000), offset=1)
    x[...] = random_floats(x.shape, np.float32)
    expected = x.astype(np.float64) * 2 - x.max(1, keepdims=True)
    assert_close(tw.fuse(lambda x: x * 2 - x.max(1, keepdims=True))(x, out=x), expected)


def test_a_tensor_that_needs_a_gradient_points_to_the_backend():
    x = torch.ones(3, requires_grad=True)
    with torch.no_grad():
        assert tw.softmax(x).sum() == 1
    with pytest.raises(ValueError, match=r"torch\.compile"):
        tw.softmax(x)


def test_autograd_hears_of_a_write():
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * saved).sum()
    tw.copy(saved, torch.zeros(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def shrunk_storage():
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(3, device="meta"), "device meta"),
        (lambda: torch.ones(3).to_sparse(), "sparse"),
        (lambda: torch.ones(3, dtype=torch.complex64).conj(), "conjugated"),
        (shrunk_storage, "no data"),
        (lambda: np.ma.ones(3), "mask"),
        (lambda: np.array([None]), "references"),
        (lambda: np.array(["a"], np.dtypes.StringDType()), "references"),
        (lambda: None, "expected an array"),
        (lambda: [[1], [2, 3]], "does not convert"),
        (lambda: tw.spec(3, "float32"), "has no data"),
    ],
)
def test_what_has_no_plain_bits_in_memory_is_refused(make, message):
    with pytest.raises(tw.Error, match=message):
        tw.contiguous(make())


def test_a_destination_whose_update_would_be_lost_is_refused():
    x = np.ones(3)
    with pytest.raises(ValueError, match="out is read-only"):
        tw.softmax(x, out=np.broadcast_to(0.0, 3))
    with pytest.raises(TypeError, match="out must be an array"):
        tw.softmax(x, out=[0.0] * 3)


class Convertible:
    """Nothing but `__array__`."""

    def __init__(self, convert):
        self.convert = convert

    def __array__(self, dtype=None, copy=None):
        return self.convert()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: Convertible(x.copy),
        lambda x: Convertible(lambda: x.copy()[...]),
        lambda x: Convertible(lambda: np.frombuffer(bytearray(x))),
        lambda x: SimpleNamespace(__dlpack__=lambda **options: x.copy().__dlpack__(**options)),
    ],
)
def test_a_destination_that_only_gives_copies_is_refused(wrap):
    with pytest.raises(tw.ArgumentTypeError, match="copies"):
        tw.copy(wrap(np.zeros(3)), np.ones(3))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: Convertible(lambda: x),
        lambda x: SimpleNamespace(__array_interface__=x.__array_interface__),
        memoryview,
    ],
)
def test_a_destination_that_lends_its_memory_is_written(wrap):
    x = np.zeros(3)
    tw.copy(wrap(x), np.ones(3))
    assert x.all()


def test_a_mask_behind_a_conversion_is_not_lost():
    with pytest.raises(tw.ArgumentTypeError, match="mask"):
        tw.softmax(Convertible(lambda: np.ma.masked_equal([1.0, 2.0], 2)))


def test_a_dual_tensor_is_refused_and_its_neighbours_are_not():
    x = torch.zeros(2)
    with forward_ad.dual_level():
        assert tw.softmax(x).tolist() == [0.5, 0.5]
        with pytest.raises(tw.ArgumentError, match="tangent"):
            tw.softmax(forward_ad.make_dual(x, x))


def under_fake_mode(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        function(x)


TRANSFORMS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "make_fx of fakes": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "jit": lambda f, x: torch.jit.trace(f, x, check_trace=False),
    "fake mode": under_fake_mode,
    "a fake tensor": lambda f, x: f(FakeTensorMode().from_tensor(x)),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "functionalize, far into the storage": lambda f, x: torch.func.functionalize(lambda y: f(y[-1]))(x),
    "functionalize, of a captured tensor": lambda f, x: torch.func.functionalize(lambda _: f(x))(x),
    "grad, of a captured tensor": lambda f, x: torch.func.grad(lambda y: (y * f(x)).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "vmap": lambda f, x: torch.vmap(f)(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_call_that_pytorch_would_not_see_is_refused(transform):
    if transform is TRANSFORMS["jit"]:
        needs_torch("has jit.trace", since="2.6", before="2.16")
    x = torch.ones(300, 300)
    tw.softmax(x)  # a known plan must not skip the check
    with pytest.raises(tw.Error):
        transform(lambda y: tw.softmax(y), x)


def test_modes_that_only_watch_do_no_harm():
    x = torch.nn.Parameter(torch.zeros(2), requires_grad=False)
    with FlopCounterMode(display=False), torch.device("meta"):
        assert tw.softmax(x).tolist() == [0.5, 0.5]


VIEWS = {
    "the same": lambda s: (s[:40], s[:40]),
    "shifted": lambda s: (s[:40], s[1:41]),
    "transposed": lambda s: (s[:40], s[:40].T),
    "reversed": lambda s: (s[:40], s[:40, ::-1]),
    "interleaved": lambda s: (s[::2], s[1::2]),
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize(
    "function",
    [lambda x: x - x.mean(0) * x[0], lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True), lambda x: x @ x],
    ids=["columns", "rows", "product"],
)
@pytest.mark.parametrize("wrap", [np.asarray, Exporter], ids=["array", "exporter"])
def test_an_out_that_aliases_an_input_is_as_if_the_input_were_read_first(function, views, wrap):
    x, out = views(random_floats((80, 40), np.float32))
    expected = function(x.astype(np.float64))
    tw.fuse(function)(x, out=wrap(out))
    assert_close(out, expected)


def test_several_outs_may_swap_with_the_inputs():
    x, y = np.arange(100.0), -np.arange(100.0)
    results = tw.fuse(lambda x, y: (y + 1, x + 2))(x, y, out=(x, y))
    assert (results[0] is x, results[1] is y, x[5], y[5]) == (True, True, -4, 7)


def test_a_repeated_call_still_sees_new_flags_and_new_aliases():
    storage = np.arange(30.0)
    for _ in range(3):
        tw.copy(storage[20:], storage[9::-1])
    tw.copy(storage[:10], storage[9::-1])
    assert storage[:10].tolist() == list(range(10))[::-1]
    frozen = storage[20:]
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        tw.copy(frozen, storage[9::-1])


@pytest.mark.parametrize("step", [1, -1])
def test_a_repeated_call_sees_an_overlap_at_the_far_end_of_a_view(step):
    storage = np.arange(3000.0)[::step]
    expected, double = 2 * storage[1499:499:-1], tw.fuse(lambda x: x * 2)
    for _ in range(3):
        double(storage[1499:499:-1], out=storage[2000:])
    np.testing.assert_array_equal(double(storage[1499:499:-1], out=storage[:1000]), expected)


def test_short_lived_dtypes_are_not_confused():
    for width in [*range(1, 40)] * 3:
        x = np.array([b"z" * width] * 3)
        assert tw.contiguous(x).tolist() == x.tolist()
