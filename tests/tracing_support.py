"""Judging a fused function by the same function under plain NumPy."""

import copy

import numpy as np

import tilewright as tw


def assert_same(results, expected):
    for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        result, wanted = np.asarray(result), np.asarray(wanted)
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), position
        if result.dtype.kind == "f":
            tolerance = 20 * np.finfo(result.dtype).eps
            np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance, err_msg=str(position))
        else:
            np.testing.assert_array_equal(result, wanted, err_msg=str(position))


def check(function, *args, **kwargs):
    assert_same(tw.fuse(function)(*args, **kwargs), function(*args, **kwargs))


def assert_alike(ours, theirs):
    """Two nestings of containers and objects, with the same types and values throughout."""
    if isinstance(theirs, np.ndarray | np.generic):
        return assert_same([ours], [theirs])
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_alike(list(ours.values()), list(theirs.values()))
    elif hasattr(theirs, "__iter__") and not isinstance(theirs, str | set):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    elif not hasattr(theirs, "__dict__"):
        assert ours == theirs
    if hasattr(theirs, "__dict__"):
        assert_alike(vars(ours), vars(theirs))
    return None


def check_calls(function, *args, calls=3):
    """Call after call, the results and all that the arguments hold are as NumPy leaves them."""
    fused, ours, theirs = tw.fuse(function), copy.deepcopy(args), copy.deepcopy(args)
    for _ in range(calls):
        assert_alike(fused(*ours), function(*theirs))
        assert_alike(ours, theirs)
