"""Gathers, embedding bags and losses: how they fuse, and what they do with a bad index."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tilewright as tw
from benchmarks.indexed import Recommender
from tilewright.torch_backend import record

READS = {
    "embedding": lambda x, at: F.embedding(at, x),
    "bag": lambda x, at: F.embedding_bag(at[None], x),
    "index_select": lambda x, at: x.index_select(0, at),
    "gather": lambda x, at: x.gather(0, at[None]),
    "scatter": lambda x, at: x.scatter(0, at[None], 1.0),
    "cross_entropy": lambda x, at: F.cross_entropy(x.T, at),
    "index": lambda x, at: x[at],
}


@pytest.mark.parametrize("name", READS)
def test_an_index_is_refused_where_eager_refuses_it(compiled, name):
    read, x = READS[name], torch.randn(5, 3)
    run = compiled(read)
    for index in (4, 5, -1, -5, -6, 2**40):
        at = torch.tensor([0, index, 2])
        try:
            expected = read(x, at)
        except (IndexError, RuntimeError):
            with pytest.raises(tw.BadIndexError, match=str(index)):
                run(x, at)
        else:
            assert_close(run(x, at), expected)


def test_embeddings_fuse_with_their_norm(compiled):
    def embed(ids, words, places):
        return F.layer_norm(F.embedding(ids, words) + F.embedding(torch.arange(7), places), (32,))

    args = torch.randint(50, (2, 7)), torch.randn(50, 32), torch.randn(9, 32)
    with record() as report:
        assert_close(compiled(embed)(*args), embed(*args))
    assert len(report.kernels) == 1


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, 1])
def test_embedding_bags(compiled, mode, padding):
    def pool(table, indices, offsets):
        settings = {"mode": mode, "padding_idx": padding}
        return (
            F.embedding_bag(indices.view(4, 3), table, **settings),
            F.embedding_bag(indices, table, offsets, **settings),
            F.embedding_bag(indices, table, offsets, include_last_offset=True, **settings),
        )

    indices = torch.tensor([1, 1, 1, 0, 5, 1, 2, 2, 3, 4, 0, 5])
    args = torch.randn(6, 20), indices, torch.tensor([0, 0, 3, 4, 4, 9, 12])
    with record() as report:
        assert_close(compiled(pool)(*args), pool(*args))
    assert not report.in_pytorch


def test_equal_bags_are_one_kernel(compiled):
    with record() as report:
        compiled(lambda x, at: F.embedding_bag(at, x).relu())(torch.randn(9, 16), torch.randint(9, (4, 5)))
    assert len(report.kernels) == 1


@pytest.mark.parametrize("offsets", [[1, 2], [0, 5], [0, -1], [0, 3, 2]])
def test_bad_offsets_are_refused(compiled, offsets):
    with pytest.raises(tw.BadIndexError):
        compiled(lambda *x: F.embedding_bag(*x))(torch.arange(4), torch.randn(4, 2), torch.tensor(offsets))


def test_an_embedding_bag_trains_in_pytorch(compiled):
    bag, indices = torch.nn.EmbeddingBag(9, 4), torch.randint(9, (3, 5))
    with record() as report:
        assert_close(
            *(torch.autograd.grad(f(indices).square().sum(), bag.weight) for f in (compiled(bag), bag))
        )
    assert "notes for its gradient" in str(report)


@pytest.mark.parametrize("is_ragged", [False, True])
@torch.no_grad()
def test_a_recommender_leaves_nothing_to_pytorch(compiled, is_ragged):
    model = Recommender(tables=3, rows=50, width=8)
    inputs = model.sample(16, is_ragged=is_ragged)
    with record() as report:
        assert_close(compiled(model)(*inputs), model(*inputs))
    assert not report.in_pytorch


@pytest.mark.parametrize("settings", [{}, {"label_smoothing": 0.1, "weight": torch.arange(1.0, 7)}])
def test_cross_entropy_and_its_gradient_leave_nothing_to_pytorch(compiled, settings):
    def loss(table, ids, targets):
        return F.cross_entropy(F.embedding(ids, table), targets, **settings)

    table, ids = torch.randn(4, 6, requires_grad=True), torch.tensor([0, 3, 3, 1])
    with record() as report:
        losses = [f(table, ids, torch.tensor([5, -100, 0, 2])) for f in (compiled(loss), loss)]
        assert_close(*((x, torch.autograd.grad(x, table)) for x in losses))
    assert not report.in_pytorch


def test_the_first_of_equal_extremes_and_the_first_nan_are_found(compiled):
    def function(x):
        return x.argmax(1), x.argmin(1), x.argmax(), *x.max(1), *x.min(0, keepdim=True)

    x = torch.randint(3, (5, 70)).float()
    x[1, [40, 50]] = torch.nan
    assert_close(compiled(function)(x), function(x), equal_nan=True)


def test_a_long_running_total_does_not_drift(compiled):
    x = torch.full((1_000_000,), 0.1)
    assert_close(compiled(lambda x: x.cumsum(0))(x), x.cumsum(0))


def test_truths_add_up_to_a_truth(compiled):
    args = torch.tensor([True, False, False]), torch.tensor([0, 1, 1]), torch.ones(3, dtype=torch.bool)
    assert compiled(lambda x, at, y: x.scatter_add(0, at, y))(*args).tolist() == [True, True, False]


def test_shifts_and_bit_casts(compiled):
    def function(x, count):
        bits = (x * 2).view(torch.int32)
        return (
            bits << count,
            bits >> count,
            (bits >> 16 << 16).view(torch.float32) + 0,
            x.view(torch.int16) + 0,
        )

    args = torch.randn(6), torch.tensor([0, 1, 31, 32, 100, -1], dtype=torch.int32)
    assert_close(compiled(function)(*args), function(*args), rtol=0, atol=0)
