"""What a fused function reads is never stale, and what it does to objects happens on every call."""

import abc
import argparse
import contextlib
import contextvars
import functools
import itertools
import math
import os
import pickle
import queue
import random
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pytest
from tracing_support import assert_alike, assert_same, check, check_calls

import tilewright as tw

X = np.arange(4, dtype=np.float32)
GAIN = 2.0
CALLS = 0


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("gain",)


class Settings(dict):
    __getattr__ = dict.__getitem__


class Pair(NamedTuple):
    gain: object

    def apply(self, x):
        return x * self.gain * GAIN


def by_attribute(holder):
    return lambda x: x * holder.gain, lambda value: setattr(holder, "gain", value)


def by_item(holder, key):
    return lambda x: x * holder[key], lambda value: holder.__setitem__(key, value)


def set_global(value):
    globals()["GAIN"] = value


def helper(x):
    return x * GAIN


def by_closure():
    gain = None

    def rebind(value):
        nonlocal gain
        gain = value

    return lambda x: x * gain, rebind


def by_class():
    class Base:
        gain = None

    class Derived(Base):
        def __call__(self, x):
            return x * self.gain

    return Derived(), lambda value: setattr(Base, "gain", value)


def by_nesting():
    root = Box(layers=[{"norm": (Box(),)}])
    return (
        lambda x: x * root.layers[0]["norm"][0].gain,
        lambda value: setattr(root, "layers", [{"norm": (Box(gain=value),)}]),
    )


def by_module():
    module = ModuleType("settings_of_a_test")
    exec("def apply(x): return x * gain", vars(module))
    return lambda x: module.apply(x), lambda value: setattr(module, "gain", value)


def by_replaced_helper():
    holder = Box()
    return lambda x: holder.apply(x), lambda value: setattr(holder, "apply", lambda x: x * value)


def by_default():
    def scale(x, gain=None):
        return x * gain

    return lambda x: scale(x), lambda value: setattr(scale, "__defaults__", (value,))


def by_context():
    variable = contextvars.ContextVar("gain")
    return lambda x: x * variable.get(), variable.set


class Layer(abc.ABC, Generic[TypeVar("T")]):
    @abc.abstractmethod
    def apply(self, x):
        return x * self.gain

    @property
    def gain(self):
        return self.look_up()

    @staticmethod
    def look_up():
        return GAIN


class Concrete(Layer):
    def apply(self, x):
        assert isinstance(self, Layer) and type(self) is Concrete
        return super().apply(x)


@contextlib.contextmanager
def current_gain():
    yield GAIN


def through_a_context_manager(x):
    with current_gain() as gain:
        return x * gain


def through_an_import(x):
    from test_state_alias import GAIN

    return x * GAIN


ROUTES = {
    "object": lambda: by_attribute(Box()),
    "slots": lambda: by_attribute(Slotted()),
    "namespace": lambda: by_attribute(SimpleNamespace()),
    "options": lambda: by_attribute(argparse.Namespace()),
    "thread": lambda: by_attribute(threading.local()),
    "function": lambda: by_attribute(lambda: None),
    "dict": lambda: by_item({}, "gain"),
    "long dict": lambda: by_item(dict.fromkeys(range(1000)), 7),
    "ordered": lambda: by_item(OrderedDict(), ("a", 1)),
    "subclass": lambda: by_item(Settings(), "gain"),
    "list": lambda: by_item([None], 0),
    "long list": lambda: by_item([0] * 1000, -1),
    "deque": lambda: by_item(deque([None]), 0),
    "closure": by_closure,
    "class": by_class,
    "nesting": by_nesting,
    "module": by_module,
    "replaced helper": by_replaced_helper,
    "default": by_default,
    "context": by_context,
    "global": lambda: (lambda x: x * GAIN, set_global),
    "helper": lambda: (lambda x: helper(x), set_global),
    "partial": lambda: (functools.partial(helper), set_global),
    "fused helper": lambda: (lambda x, inner=tw.fuse(helper): inner(x), set_global),  # noqa: B008
    "method": lambda: (Concrete().apply, set_global),
    "new instance": lambda: (lambda x: Concrete().apply(x), set_global),
    "named tuple": lambda: (Pair(1).apply, set_global),
    "context manager": lambda: (through_a_context_manager, set_global),
    "import": lambda: (through_an_import, set_global),
}


@pytest.mark.parametrize("route", ROUTES)
def test_state_is_never_stale(route, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    alias = ModuleType("test_state_alias")
    exec("def __getattr__(name): return look_up()", vars(alias))
    alias.look_up = Layer.look_up
    monkeypatch.setitem(sys.modules, "test_state_alias", alias)
    function, rebind = ROUTES[route]()
    fused = tw.fuse(function)
    for value in (2.0, 3.0, 4.0, 5, X + 1, X + 2, X + 3, X[:1], 2.0):
        rebind(value)
        assert_same([fused(X), fused(X)], [X * value] * 2)


def test_a_captured_array_may_be_replaced_by_its_like():
    box = SimpleNamespace(gain=X + 1)
    fused = tw.fuse(lambda x: x * box.gain)
    fused(X)
    box.gain = X + 2
    assert_same([fused(X)], [X * (X + 2)])


def test_a_method_sees_its_object_change(traces):
    class Scaler:
        training = False

        def __init__(self, gain):
            self.gain = gain

        @tw.fuse
        def __call__(self, x):
            return x * (1 + self.gain) * (2 if self.training else 1) + getattr(self, "bias", 0)

    scaler = Scaler(X.copy())
    plan = tw.plan(scaler.__call__, X)
    for step in range(12):
        scaler.training = step % 2 == 0
        if step % 3:
            scaler.gain = X + step
        scaler.gain += 1
        expected = X * (1 + scaler.gain) * (1 + scaler.training)
        assert_same([scaler(X), plan(X), Scaler(X)(X)], [expected, expected, X * (1 + X)])
    assert traces() <= 8  # for calls and the plan, in either mode, before and after it is seen to vary
    Scaler.bias = 1
    assert_same([scaler(X)], [expected + 1])


def test_a_number_that_keeps_changing_becomes_a_run_time_value(traces):
    state = Box(step=1)
    fused = tw.fuse(lambda x: x * (min(state.step, 7) / math.sqrt(state.step) if state.step > 3 else 1))
    for state.step in range(1, 30):
        assert_same([fused(X)], [X * (min(state.step, 7) / math.sqrt(state.step) if state.step > 3 else 1)])
    assert traces() == 3


def test_the_sign_of_zero_and_nan_are_guarded():
    state = Box(sign=0.0)
    fused = tw.fuse(lambda x: x * math.copysign(1, state.sign))
    for state.sign in (0.0, -0.0, 0.0, math.nan, -math.nan, math.nan):
        assert fused(X)[1] == math.copysign(1, state.sign)


def test_the_environment_is_state(monkeypatch):
    fused = tw.fuse(lambda x: x * float(os.environ["TEST_GAIN"]) + int(os.getenv("TEST_BIAS", "0")))
    for gain, bias in ("10", "20", "21"):
        monkeypatch.setenv("TEST_GAIN", gain)
        monkeypatch.setenv("TEST_BIAS", bias)
        assert_same([fused(X)], [X * int(gain) + int(bias)])


@pytest.mark.parametrize(
    "use",
    [
        lambda x, table: x * np.sort(table),
        lambda x, table: x * 2 if table.sum() > 4 else x,
        lambda x, table: x * float(table[0] + 1),
        lambda x, table: x * table.tolist()[0],
        lambda x, table: x * np.fft.fft(table).real.astype(np.float32),
        lambda x, table: x * memoryview(table)[0],
    ],
)
def test_state_whose_values_are_needed_is_not_stale_either(use):
    table = np.ones(4, np.float32)
    fused = tw.fuse(lambda x: use(x, table))
    for _ in range(3):
        assert_same([fused(X)], [use(X, table)])
        table[0] += 1


def test_a_module_of_pytorch_holds_state():
    torch = pytest.importorskip("torch")

    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(4))

        @tw.fuse
        def forward(self, x):
            return x * self.weight + self.weight.detach().flip(0)

    module = Scale()
    with torch.no_grad():
        for number in (2.0, 3.0):
            module.weight.data = torch.full((4,), number)
            assert module(torch.ones(4)).tolist() == [2 * number] * 4


def test_arrays_that_are_not_what_they_seem():
    class Exported:
        def __init__(self, array):
            self.array, self.__array_interface__ = array, array.__array_interface__

    double, array = tw.fuse(lambda x: x * 2), X.copy()
    exported = Exported(array)
    for _ in range(2):
        array += 1
        assert_same([double(exported)], [array * 2])
    with pytest.warns(PendingDeprecationWarning):
        matrix = np.matrix(np.ones((2, 2)))
    for call in (lambda: double(matrix), lambda: tw.fuse(lambda x: x * matrix)(np.ones((2, 2)))):
        with pytest.raises(tw.ArgumentTypeError, match="matrix has its own"):
            call()


def test_a_call_does_not_keep_its_arguments_alive():
    x, holder = X.copy(), Box(gain=2.0)
    fused = tw.fuse(lambda holder, named: helper(named["x"]) * holder.gain)
    fused(holder, {"x": x})
    alive = weakref.ref(x), weakref.ref(holder)
    del x, holder
    assert [reference() for reference in alive] == [None, None]


# Randomness, and other effects that cannot be repeated

GENERATOR = np.random.default_rng(0)
COUNTER = itertools.count()
QUEUE = queue.Queue()
draw = np.random.standard_normal


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * (np.random.random(x.shape) < 0.5), "random draw"),
        (lambda x: x + draw(4), "random draw"),
        (lambda x: x + GENERATOR.normal(size=4), "random draw"),
        (lambda x: x + np.random.default_rng().normal(size=4), "random draw"),
        (lambda x: x + np.random.RandomState().rand(4), "random draw"),
        (lambda x: x * random.random(), "random draw"),
        (lambda x: x * random.Random().random(), "random draw"),
        (lambda x: x * random.choice([1, 2]), "random draw"),
        (lambda x: x * os.urandom(1)[0], "random draw"),
        (lambda x: x * next(COUNTER), "this count cannot be traced"),
        (lambda x: QUEUE.put(x), "this Queue cannot be traced"),
    ],
)
def test_what_a_call_could_not_repeat_is_refused_at_its_line(function, message):
    with pytest.raises(tw.TraceError, match=message) as caught:
        tw.fuse(function)(X)
    assert f"{__file__}:{function.__code__.co_firstlineno}," in str(caught.value)


def test_a_draw_by_compiled_code_is_refused():
    hidden = functools.lru_cache(maxsize=0)(lambda: np.random.random(4))
    with pytest.raises(tw.TraceError, match="random draw"):
        tw.fuse(lambda x: x + hidden())(X)


def test_a_generator_that_the_function_seeds_is_a_constant():
    check(lambda x, seed: [x + np.random.default_rng(seed).random(4), x * random.Random(1).random()], X, 3)


# Writes to objects and containers


@dataclass
class Moments:
    mean: object
    history: list = field(default_factory=list)


def rebinds_items(p, g):
    p["w"] = p["w"] - g
    p["steps"] = p.get("steps", 0) + 1
    p["order"] = p.pop("order")


def rebinds_attributes(state, x):
    state.out = y = x * state.gain
    state.gain, state.last, state.total = state.gain + 1, (x, {"y": [y]}), state.total + y.sum()
    state.a, state.b = state.b, state.a
    return y


def changes_containers(items, window, seen, groups, x):
    items.append(items.pop(0) + x)
    window.append(x * len(items))
    seen.add(len(window))
    groups["all"].append(window[0])


def changes_a_record(record, x):
    record.mean = 0.5 * record.mean + x
    record.history.append(Moments(record.mean.max()))
    return Box(mean=record.mean)


def deletes(state):
    if hasattr(state, "flag"):
        del state.flag
    else:
        state.flag = "set"


def one_container_twice(first, second):
    first["w"] = first["w"] + 1
    return second["w"] * 2


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (rebinds_items, ({"order": "first", "w": X}, X)),
        (rebinds_attributes, (Box(gain=1.0, total=0.0, a=X, b=X + 1), X)),
        (changes_containers, ([X, X + 1], deque(maxlen=2), set(), defaultdict(list), X)),
        (changes_a_record, (Moments(X), X)),
        (deletes, (Box(),)),
        (one_container_twice, [{"w": X}] * 2),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_changes_happen_on_every_call(function, args):
    check_calls(function, *args, calls=4)


def test_containers_that_become_one_are_traced_again():
    fused, first, second = tw.fuse(one_container_twice), {"w": X}, {"w": X}
    assert_same(
        [fused(first, second), fused(second, second), fused(first, second)], [2 * X, 2 * X + 2, 2 * X + 2]
    )


def test_what_is_stored_is_what_python_would_store():
    def store(state, x):
        state.x, state.out, state.row, state.loss = x, (y := x * 2), y[1:], y.sum()
        state.same = state.out
        return y

    state = Box()
    y = tw.fuse(store)(state, X)
    assert state.x is X and state.out is state.same is y and np.shares_memory(state.row, y)
    assert type(state.loss) is np.float32


def test_globals_cells_and_classes_are_written(monkeypatch, traces):
    monkeypatch.setitem(globals(), "CALLS", 0)
    total, losses = 0.0, []

    class Counted:
        made = 0

        def __init__(self):
            type(self).made += 1

    @tw.fuse
    def step(x):
        global CALLS
        nonlocal total
        CALLS += 1
        total += 0.5
        Counted()
        losses.append(x.sum() * CALLS)

    for _ in range(20):
        step(X)
    assert (CALLS, total, Counted.made, losses) == (20, 10, 20, [6 * n for n in range(1, 21)])
    assert traces() <= 2


def test_a_cached_property_is_computed_once():
    class Layer:
        @functools.cached_property
        def doubled(self):
            return self.weight * 2

    layer = Layer()
    layer.weight = X
    check_calls(lambda layer, x: x + layer.doubled, layer, X)


def test_state_may_be_keyed_by_the_identity_of_an_array():
    def step(moments, p):
        moments[id(p)] = moments.get(id(p), 0) + p

    fused, moments, other = tw.fuse(step), {}, X + 1
    for p in (X, other, X, X):
        fused(moments, p)
    assert_alike(moments, {id(X): 3 * X, id(other): other})


def test_a_refused_call_changes_nothing():
    def fails(state, x):
        state.count += 1
        state.items.append(x)
        x += 1
        return np.sort(x)

    state, x = Box(count=0, items=[]), X.copy()
    with pytest.raises(tw.TraceError):
        tw.fuse(fails)(state, x)
    assert_alike((state, x), (Box(count=0, items=[]), X))


def test_a_function_that_holds_traced_values_cannot_be_stored():
    with pytest.raises(tw.TraceError, match="cannot store a function"):
        tw.fuse(lambda state, x: setattr(state, "backward", lambda: x))(Box(), X)


def test_other_threads_see_the_real_program():
    state, seen = Box(gain=X), []

    def look():
        seen.extend([state.gain is X, type(np.zeros(1)), vars(state).keys() == {"gain"}])

    @functools.cache  # compiled code, which leads out of the trace
    def look_from_a_thread():
        (thread := threading.Thread(target=look)).start()
        thread.join()

    def function(x):
        state.out = x * state.gain + np.zeros(4)
        look_from_a_thread()

    tw.fuse(function)(X)
    assert seen == [True, np.ndarray, True]


def test_results_are_of_the_real_classes():
    Point = namedtuple("Point", "x")
    point, moments, box = tw.fuse(lambda x: (Point(x), Moments(x), Box(x=x)))(X)
    assert (type(point), type(moments), type(box)) == (Point, Moments, Box)
    assert_alike(pickle.loads(pickle.dumps(box)), Box(x=X))


def test_images_have_the_types_of_their_originals():
    state = Box(weight=X, many=[0] * 100)

    def function(x, n):
        kinds = [
            type(value)
            for value in (x, state.weight, np.zeros(1), n, state.many, range(n), x.sum(), state, int)
        ]
        assert kinds == [np.ndarray, np.ndarray, np.ndarray, int, list, range, np.float32, Box, type]
        assert isinstance(Box, type) and type(x) is np.ndarray and not isinstance(x, range)

    tw.fuse(function)(X, 2)
