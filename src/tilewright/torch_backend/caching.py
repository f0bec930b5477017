"""Letting AOTAutograd's disk cache keep our graphs, so that a second process need not trace them again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from unittest import mock

import torch
from torch import fx
from torch._functorch import config
from torch._inductor import codecache
from torch._inductor.output_code import OutputCode

from tilewright.runtime import disk_cache
from tilewright.torch_backend.execution import CompiledGraph, Settings
from tilewright.torch_backend.listing import graph_of, listing_of

# Earlier releases keep only what Inductor has made.
_IS_OPEN = torch.__version__ >= (2, 13)
_SWITCHES = {
    "force_autograd_cache": True,
    "bundled_autograd_cache": True,
    "force_non_lazy_backward_lowering": True,  # an entry is written once it has both graphs
}
# Working out the key takes longer than tracing a small graph does.
_MIN_NODES = 32


class StoredGraph(OutputCode):  # type: ignore[misc]
    """A compiled graph in the form that the cache takes. Only its listing is pickled."""

    def __init__(self, module: fx.GraphModule, settings: Settings) -> None:
        super().__init__()
        self._boxed_call = True  # AOTAutograd's name for taking one list
        names = (node.target for node in module.graph.find_nodes(op="get_attr"))
        self._constants = {name: attrgetter(name)(module) for name in names}
        self._listing, self._settings = listing_of(module.graph), settings
        self.post_compile()

    def __call__(self, inputs: list[object]) -> Sequence[torch.Tensor]:
        return self._graph(inputs)

    def prepare_for_serialization(self) -> None:
        del self._graph

    def post_compile(self, *for_inductor: object) -> None:
        self._graph = CompiledGraph(self._constants, graph_of(self._listing), self._settings)


@contextmanager
def cached_if_safe(module: fx.GraphModule, settings: Settings) -> Iterator[None]:
    """The key is made of the captured module, attributes included, and says nothing of the backend."""
    nodes = module.graph.nodes
    if not (_IS_OPEN and len(nodes) >= _MIN_NODES and all(map(_is_told_by_its_text, nodes))):
        yield
        return
    module.tilewright = disk_cache.source_digest(*disk_cache.HOST_LAYERS), repr(settings)
    # For the key's sake it would import Inductor's code generators, which takes longer than all the rest.
    no_generators = mock.patch.object(codecache, "init_backend_registration", lambda: None, create=True)
    with config.patch(_SWITCHES), no_generators:
        yield


def _is_told_by_its_text(node: fx.Node) -> bool:
    """A constant's values are not in the key, and nor is the code of a user's own operator."""
    operators = torch._ops.OperatorBase, torch._ops.OpOverloadPacket
    is_foreign = isinstance(node.target, operators) and not str(node.target).startswith("aten.")
    return not is_foreign and node.op not in ("get_attr", "call_module")
