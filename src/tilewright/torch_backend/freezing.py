"""Parameters as constants."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import TypeAlias

import numpy as np
import torch
from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from tilewright.frontends.numpy.trace import contents_of
from tilewright.ir.constants import Computed, Constant
from tilewright.ir.errors import ArgumentError
from tilewright.ir.layout import Layout
from tilewright.ir.program import Scalar
from tilewright.runtime.arrays import NDArray

Run: TypeAlias = Callable[[list[torch.Tensor], tuple[Scalar, ...]], Sequence[torch.Tensor]]

# For each parameter, a stamp and its constant. A model's graphs so share what is packed.
_constants = WeakIdKeyDictionary()
_version = attrgetter("_version")


def detach_parameters(module: fx.GraphModule, inputs: Sequence[object], *, is_quantised: bool) -> None:
    """Keep autograd from recording for the parameters in a graph that Dynamo has captured."""
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    for node, value in zip(placeholders, inputs, strict=True):
        has_gradient = torch.is_grad_enabled() and getattr(value, "requires_grad", False)
        if not isinstance(value, nn.Parameter):
            if has_gradient and is_quantised:
                raise ArgumentError(
                    f"weights= is for inference, and {node.name} requires grad: call under torch.no_grad()"
                )
        elif not (traced := node.meta["example_value"]).is_inference() and traced._version:
            raise ArgumentError(f"freeze makes parameters constants, and the code writes {node.name}")
        elif has_gradient:
            with graph.inserting_after(placeholders[-1]):
                detached = graph.call_method("detach")
            node.replace_all_uses_with(detached)
            detached.args = (node,)
    module.recompile()


class FrozenRegion:
    """Dynamo gives one graph to all models of a class, and like layers are one region. So each set of
    parameters has plans of its own, which last until one of them is written, or dies.

    `make` is given the constants, by their positions among the tensors.
    """

    def __init__(self, make: Callable[[Mapping[int, Constant]], Run]) -> None:
        self._make = make
        self._frozen: dict[Hashable, tuple[Hashable, Run, list[weakref.ref[nn.Parameter]]]] = {}

    def run(self, tensors: list[torch.Tensor], numbers: tuple[Scalar, ...]) -> Sequence[torch.Tensor]:
        parameters = {at: x for at, x in enumerate(tensors) if issubclass(type(x), nn.Parameter)}
        key, stamp = (*parameters, *map(id, parameters.values())), _stamp([*parameters.values()])
        frozen = self._frozen.get(key)
        if frozen is None or frozen[0] != stamp:
            run = self._make({at: _constant_of(x) for at, x in parameters.items()})
            forget = partial(self._frozen.pop, key)
            frozen = self._frozen[key] = stamp, run, [weakref.ref(x, forget) for x in parameters.values()]
        return frozen[1](tensors, numbers)


def _stamp(parameters: Sequence[nn.Parameter]) -> Hashable:
    """It changes when PyTorch writes one of them, or gives it other memory."""
    addresses = (*map(torch.Tensor.data_ptr, parameters),)
    try:
        return addresses, *map(_version, parameters)
    except RuntimeError:  # one that was made in inference mode counts no writes
        return addresses, *(x._version for x in parameters if not x.is_inference())


def _constant_of(parameter: nn.Parameter) -> Constant:
    """A snapshot that is kept only if a plan reads it as it is. Most are read packed."""
    stamp = _stamp([parameter])
    if (known := _constants.get(parameter)) is None or known[0] != stamp:
        array = contents_of(parameter.detach())
        layout = Layout.dense(array.shape, array.dtype)
        known = _constants[parameter] = (
            stamp,
            Constant(Computed(layout.nbytes, partial(_copy, array)), layout),
        )
    constant: Constant = known[1]
    return constant


def _copy(array: NDArray, memory: NDArray) -> None:
    np.copyto(memory.view(array.dtype).reshape(array.shape), array)
