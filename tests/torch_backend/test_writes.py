"""Writes into a graph's inputs: eager's meaning, in place, at the cost of the part."""

import pytest
import torch
from support import needs_torch
from torch.testing import assert_close

import tilewright as tw
from tilewright.torch_backend import record

AT = torch.tensor([5, 2])


def bytes_written(programs):
    views = [view for program in programs for step in program.steps for view in step.writes]
    return sum(view.distinct.layout.nbytes for view in views)


def assign(target, key, value):
    target[key] = value


def update_and_read(cache, row):
    cache[:, 17] = row * 2
    return cache.sum(1)


def read_and_update(cache, row):
    old = cache[:, 17] + 1
    cache[:, 17] = row
    return old


def two_steps(cache, row):
    cache[:, 3] = row
    cache[:, 4] = cache[:, 3] * 2
    cache[1, 7:9, ::2] -= 1


PARTIAL_WRITES = {
    "row": lambda cache, row: assign(cache, (slice(None), 17), row),
    "slice": lambda cache, row: assign(cache, (slice(None), slice(17, 19)), row[:, None]),
    "stepped": lambda cache, row: assign(cache, (slice(None), slice(10, 16, 3)), row[:, None]),
    "element": lambda cache, row: assign(cache, (1, -2, 3), 7),
    "nested": lambda cache, row: assign(cache[1:], (slice(None), 4), row[1:]),
    "reshaped": lambda cache, row: assign(cache.view(-1), slice(40, 48), row[0]),
    "transposed": lambda cache, row: assign(cache.transpose(0, 1), 9, row),
    "add_": lambda cache, row: cache[:, 17].add_(row).sum(),
    "index_copy_": lambda cache, row: cache.index_copy_(1, AT, torch.stack([row, -row], 1)).sum(1),
    "index_put_": lambda cache, row: assign(cache, (slice(None), AT), row[:, None]),
    "accumulate": lambda cache, row: cache.index_put_((AT * 0, AT * 0), row[:2], accumulate=True)[0, 0] * 1,
    "index_add_": lambda cache, row: cache.index_add_(1, AT, torch.stack([row, row], 1), alpha=2)[0, 2] * 1,
    "update_and_read": update_and_read,
    "read_and_update": read_and_update,
    "two_steps": two_steps,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", PARTIAL_WRITES)
def test_a_partial_write_costs_the_part(compiled, plans, name, dtype):
    write, row = PARTIAL_WRITES[name], torch.randint(9, (3, 8)).to(dtype)
    mine = torch.randint(-1, 2, (3, 1000, 8)).to(dtype)
    theirs = mine.clone()
    with record() as report:
        assert_close((compiled(write)(mine, row), mine), (write(theirs, row), theirs))
    if name == "element":
        needs_torch("traces the type of a constant")
    assert not report.in_pytorch
    is_widened = dtype != torch.float32 and name in ("accumulate", "index_add_")
    assert is_widened or bytes_written(plans) < mine.nbytes / 20


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[1:]])
def test_a_whole_update_is_one_pass(compiled, plans, view):
    mine = torch.randn(40, 30)
    theirs, x = mine.clone(), view(mine)
    assert compiled(lambda x: x.add_(1).mul_(3))(x) is x
    view(theirs).add_(1).mul_(3)
    assert_close(mine, theirs)
    assert bytes_written(plans) == x.nbytes


@pytest.mark.parametrize("length", [None, 1, 2])
def test_a_changing_position_needs_no_new_plan(compiled, plans, length):
    def write(cache, row, position):
        cache[position if length is None else slice(position, position + length)] += row

    run, mine, theirs = compiled(write), torch.zeros(100, 3, 8), torch.zeros(100, 3, 8)
    for position in range(2, 60):
        row = torch.randn(8)
        run(mine, row, position)
        write(theirs, row, position)
    assert_close(mine, theirs)
    assert len(plans) == 2  # Dynamo takes the first position for a constant


def test_a_row_of_a_transposed_cache(compiled, plans):
    cache, expected = torch.zeros(8, 1000).T, torch.zeros(1000, 8).index_fill(0, torch.tensor(17), 1)
    compiled(assign)(cache, 17, 1)
    assert_close(cache, expected)
    needs_torch("makes no tensor of the number", since="2.6", before="2.16")
    assert bytes_written(plans) == cache[17].nbytes


def test_each_layers_cache_is_written_in_its_own_region(compiled, plans):
    def layers(x, weight, caches, position):
        for cache in caches:
            cache.index_copy_(0, position, x)
            x = ((x @ cache.T).softmax(-1) @ cache) @ weight
        return x

    x, weight, mine = torch.randn(1, 16), torch.randn(16, 16) / 4, [torch.randn(500, 16) for _ in range(4)]
    theirs, position = [cache.clone() for cache in mine], torch.tensor([7])
    assert_close(
        (compiled(layers)(x, weight, mine, position), mine), (layers(x, weight, theirs, position), theirs)
    )
    assert bytes_written(plans) < mine[0].nbytes


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def shift(a, b):
    a[1:] = a[:-1] + b[1:]
    b.copy_(b.flip(0))


def old_content_read_by_pytorch(a, b):
    old = a.clone()
    a[2] = b[0]
    return (old + a).sort(0).values, a.diagonal().sort().values, a * 2


def new_content_returned(a, b):
    total = a + b
    a.copy_(total)
    return total, total[1], b.mul_(a).T


def statistic_of_what_is_written(a, b):
    a -= a.mean(0)
    b.copy_(b @ b + a.T)


@pytest.mark.parametrize("target", ["cpu", "ascend950"])
@pytest.mark.parametrize(
    "function", [swap, shift, old_content_read_by_pytorch, new_content_returned, statistic_of_what_is_written]
)
def test_reads_and_writes_keep_their_order(compiled, function, target):
    mine = [torch.randn(6, 6), torch.randn(6, 6)]
    theirs, run = [x.clone() for x in mine], compiled(function, target)
    results, expected = ([f(*inputs) for _ in range(2)] for f, inputs in ((run, mine), (function, theirs)))
    assert_close((results, mine), (expected, theirs), rtol=1e-4, atol=1e-4)


def test_inputs_that_overlap_only_after_tracing(compiled):
    run, x = compiled(lambda a, b: a.add_(b.flip(0))), torch.arange(64.0)
    run(torch.zeros(40), torch.zeros(40))
    expected = x[:40] + x[24:].flip(0)
    run(x[:40], x[24:])
    assert_close(x[:40], expected)


def test_autograd_learns_of_a_write(compiled):
    weight, x = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * x).sum()
    compiled(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_the_backward_pass_sees_an_input_as_it_was_before_its_update(compiled, needs_gradient):
    def step(weight, average):
        y = weight * average[:].sin()
        average.lerp_(y.detach(), 0.1)
        return y.square().sum()

    def step_on_a_copy(weight, average):
        y = weight * average.clone()
        average.mul_(2)
        return y.square().sum()

    weight, start = torch.randn(5, requires_grad=True), torch.randn(5, requires_grad=needs_gradient)
    function, mine, theirs = step_on_a_copy if needs_gradient else step, start * 1, start * 1
    losses = compiled(function)(weight, mine), function(weight, theirs)
    assert_close(*(torch.autograd.grad(loss, weight) for loss in losses))
    assert_close(mine, theirs)


def test_a_bad_index_leaves_the_cache_as_it_was(compiled):
    cache = torch.zeros(4, 3)
    with pytest.raises(tw.BadIndexError, match="4"):
        compiled(lambda cache, at: cache.index_copy_(0, at, torch.ones(2, 3)))(cache, torch.tensor([1, 4]))
    assert not cache.any()
