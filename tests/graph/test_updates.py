"""Graphs that update, gather and scatter: right values, and writes that cost their part."""

import numpy as np
import pytest
from support import sample

from tilewright.compiler.pipeline import compile_request
from tilewright.compiler.request import Request
from tilewright.compiler.targets import backend_for
from tilewright.frontends.numpy.formulas import Traced
from tilewright.graph.nodes import Graph, Nodes
from tilewright.ir.backend import Options
from tilewright.ir.ops import Op
from tilewright.runtime.arrays import layout_of

INT64 = np.dtype("int64")


def start(*arrays):
    nodes = Nodes()
    return nodes, [nodes.make(Op.INPUT, (), x.shape, x.dtype, i) for i, x in enumerate(arrays)]


def compiled(arrays, results, states):
    """`states` has the new contents of each input that is written."""
    traced = Traced(Graph([*results, *states.values()]), [], None, list, written=tuple(states))
    request = Request(tuple(map(layout_of, arrays)))
    return compile_request(lambda _: traced, request, backend_for("cpu"), Options())


def bytes_written(program):
    return sum(view.distinct.layout.nbytes for step in program.steps for view in step.writes)


class Twins:
    """Random operations on [6, 8] integers, as nodes and as NumPy's values."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        layouts = [lambda x: x[:6, :8].copy(), lambda x: x[:8, :6].copy().T, lambda x: x[11:5:-1, ::2]]
        self.arrays = [rng.choice(layouts)(rng.integers(-9, 9, (12, 16))) for _ in range(3)]
        self.nodes, inputs = start(*self.arrays)
        self.values = [(node, array.copy()) for node, array in zip(inputs, self.arrays, strict=True)]

    def pick(self):
        recent = self.values[-2:] if self.rng.random() < 0.6 else self.values
        return recent[self.rng.integers(len(recent))]

    def window(self, shape):
        starts = [self.rng.integers(whole - part + 1) for whole, part in zip((6, 8), shape, strict=True)]
        return [
            range(at, at + n)[:: self.rng.choice([1, 1, -1])] for at, n in zip(starts, shape, strict=True)
        ]

    def part(self, shape):
        (node, array), ranges = self.pick(), self.window(shape)
        node, array = self.nodes.slice(node, ranges), array[np.ix_(*ranges)]
        if self.rng.random() < 0.5:
            other, addend = self.part(shape)
            return self.nodes.elementwise(Op.ADD, node, other), array + addend
        return node, array

    def any_shape(self):
        return [(6, 8), (1, 8), (2, 8), (5, 8), (6, 1), (2, 3)][self.rng.integers(6)]

    def updated(self):
        (node, array), shape = self.pick(), self.any_shape()
        (value, contents), ranges = self.part(shape), self.window(shape)
        array = array.copy()
        array[np.ix_(*ranges)] = contents
        return self.nodes.update(node, ranges, value), array

    def updated_through_a_view(self):
        (node, array), (value, contents), rows = self.pick(), self.part((2, 1)), [range(1, 5), range(8)]
        view = self.nodes.update(
            self.nodes.transpose(self.nodes.slice(node, rows), (1, 0)), [range(2), range(1)], value
        )
        array = array.copy()
        array[1:5].T[:2, :1] = contents
        return self.nodes.update(node, rows, self.nodes.transpose(view, (1, 0))), array

    def computed(self):
        return self.part((6, 8))

    def indices(self, shape, extent):
        node, array = self.part(shape)
        modulus = self.nodes.constant(extent, INT64)
        return self.nodes.elementwise(Op.FMOD, node, modulus), np.fmod(array, extent)

    def gathered(self):
        (table, contents), (rows, chosen) = self.pick(), self.indices((6, 1), 6)
        if self.rng.random() < 0.5:
            return self.nodes.gather(table, [0], [self.nodes.reshape(rows, (6,))]), contents[chosen[:, 0]]
        return self.nodes.gather(table, [0, 1], [rows, self.nodes.iota(8, INT64)]), contents[
            chosen, np.arange(8)
        ]

    def scattered(self):
        (node, array), (columns, chosen), (values, contents) = (
            self.pick(),
            self.indices((3, 1), 8),
            self.part((3, 6)),
        )
        array, combiner = array.copy(), self.rng.choice([None, Op.ADD])
        if combiner is None:
            array.T[chosen[:, 0]] = contents
        else:
            np.add.at(array.T, chosen[:, 0], contents)
        return self.nodes.scatter(node, [1], [self.nodes.reshape(columns, (3,))], values, combiner), array

    def scanned(self):
        (node, array), axis = self.pick(), int(self.rng.integers(2))
        return self.nodes.scan(Op.SUM, node, axis), array.cumsum(axis)


@pytest.mark.parametrize("seed", sample(range(5000), 150))
def test_random_updates_match_numpy(seed):
    twins = Twins(seed)
    moves = [twins.updated] * 4 + [twins.updated_through_a_view, twins.computed]
    moves += [twins.gathered, twins.scattered, twins.scanned] * (seed % 2)
    for _ in range(twins.rng.integers(1, 7)):
        twins.values.append(twins.rng.choice(moves)())
    results = [twins.part(twins.any_shape()) for _ in range(twins.rng.integers(3))]
    states = {position: twins.pick() for position in range(3) if twins.rng.random() < 0.6}
    expected = [states.get(position, twins.values[position])[1] for position in range(3)]

    plan = compiled(twins.arrays, [node for node, _ in results], {i: node for i, (node, _) in states.items()})
    returned = plan.executable(as_tensor=False).run(twins.arrays, list(twins.arrays), ())
    for actual, wanted in zip([*returned, *twins.arrays], [*(x for _, x in results), *expected], strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_row_costs_a_row_even_if_what_it_replaces_is_returned(order):
    cache, row = np.zeros((1000, 64), np.float32, order), np.ones((1, 64), np.float32)
    nodes, (old, new) = start(cache, row)
    place = [range(17, 18), range(64)]
    replaced = nodes.elementwise(Op.ADD, nodes.slice(old, place), new)
    updated = nodes.update(old, place, nodes.elementwise(Op.MULTIPLY, new, new))
    total = nodes.reduce(Op.SUM, updated, [0])
    program = compiled(
        [cache, row], [nodes.elementwise(Op.ADD, replaced, total)], {0: updated}
    ).schedule.program
    assert bytes_written(program) <= 5 * row.nbytes
    assert program.arena_bytes <= 3 * row.nbytes


def test_a_loop_of_writes_needs_no_copy_and_no_workspace():
    y, x = np.zeros((2, 300, 16), np.float32)
    nodes, (state, terms) = start(y, x)
    for i in range(1, len(y)):
        before, here = ([range(row, row + 1), range(16)] for row in (i - 1, i))
        state = nodes.update(
            state, here, nodes.elementwise(Op.ADD, nodes.slice(state, before), nodes.slice(terms, here))
        )
    program = compiled([y, x], [], {0: state}).schedule.program
    assert (bytes_written(program), program.arena_bytes) == (y[1:].nbytes, 0)


def test_arguments_may_change_places():
    a, b = np.zeros(5), np.ones(5)
    _, (first, second) = start(a, b)
    compiled([a, b], [], {0: second, 1: first}).executable(as_tensor=False).run([a, b], [a, b], ())
    assert (a.sum(), b.sum()) == (5, 0)
