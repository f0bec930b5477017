"""Views of raw storage, and the plainest possible statement of what a copy between them does."""

import numpy as np
from hypothesis import strategies as st
from support import fenced


def random_bytes(count, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(count), np.uint8).copy()


def span(shape, strides, itemsize):
    """The offset of a view's first element from its lowest byte, and the bytes from lowest to highest."""
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return -sum(r for r in reaches if r < 0), sum(map(abs, reaches)) + itemsize


def view_of(storage, shape, strides, itemsize, start=0):
    """A view with these byte strides whose lowest byte is `storage[start]`."""
    return np.ndarray(shape, f"V{itemsize}", storage, start + span(shape, strides, itemsize)[0], strides)


def fenced_view(shape, strides, itemsize, side, seed=0, guard_bytes=0):
    """Random storage that touches a protected page, and a view that spans all of it but the guard bytes."""
    storage = fenced(random_bytes(span(shape, strides, itemsize)[1] + 2 * guard_bytes, seed), side)
    return storage, view_of(storage, shape, strides, itemsize, guard_bytes)


def byte_offsets(view, storage):
    """For each byte of each element, its index in `storage`."""
    offsets = np.full((), view.ctypes.data - storage.ctypes.data)
    for extent, stride in zip((*view.shape, view.itemsize), (*view.strides, 1), strict=True):
        offsets = offsets[..., None] + np.arange(extent) * stride
    return offsets


def after_serial_copy(dst_storage, dst, src_storage, src, order=None):
    """`dst_storage` after reading all of `src`, then writing it with the axes nested as in `order`."""
    axes = (*(range(dst.ndim) if order is None else order), dst.ndim)
    targets = byte_offsets(dst, dst_storage).transpose(axes).ravel()
    values = src_storage[byte_offsets(src, src_storage).transpose(axes).ravel()]
    last_write = np.full(dst_storage.size, -1)
    np.maximum.at(last_write, targets, np.arange(targets.size))
    return np.where(last_write >= 0, values[last_write], dst_storage)


@st.composite
def disjoint_strides(draw, shape, itemsize, broadcasts=False):
    """Byte strides as slicing, reversing, permuting and padding leave them."""
    strides, stride = [0] * len(shape), itemsize
    for axis in draw(st.just(range(len(shape))[::-1]) | st.permutations(range(len(shape)))):
        if broadcasts and draw(st.integers(0, 4)) == 4:
            continue
        stride = stride * draw(st.sampled_from([1] * 8 + [2, 3])) + draw(
            st.sampled_from([0] * 14 + [1, itemsize])
        )
        strides[axis] = stride * draw(st.sampled_from([1] * 5 + [-1]))
        stride *= shape[axis]
    return tuple(strides)
