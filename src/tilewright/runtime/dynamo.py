"""Keeping `torch.compile` out of Tilewright's own code, at no cost to a call and without importing torch.

Dynamo takes over every Python frame below a compiled function, and would trace the compiler itself. It leaves
a function alone if that has two marks. One, on the function, makes a call of it a graph break. The other, on
its code, lets its frame and all those below run as plain Python. Only torch can set that one, so it may have
to wait until Dynamo is imported.
"""

import sys
from collections.abc import Callable, Iterable
from types import FunctionType

_GRAPH_BREAK = {"_torchdynamo_disable": True, "_torchdynamo_disable_msg": "Tilewright compiles it itself"}

_unmarked: list[FunctionType] = []


def hide_from_dynamo(entry_points: Iterable[object]) -> None:
    """Mark these functions, and the methods of these classes."""
    for entry in entry_points:
        for function in vars(entry).values() if isinstance(entry, type) else [entry]:
            if isinstance(function, FunctionType):
                vars(function).update(_GRAPH_BREAK)
                _unmarked.append(function)
    if "torch._dynamo" in sys.modules:
        _mark_code()


def _mark_code() -> None:
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    while _unmarked:
        function = _unmarked.pop()
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        else:
            _reroute(function)
            frames.skip_code(function.__code__)


def _reroute(function: FunctionType) -> None:
    """In PyTorch 2.6 the mark covers one frame, so the body moves behind `torch.compiler.disable`."""

    def forward(*args: object, _body: Callable[..., object], **kwargs: object) -> object:
        return _body(*args, **kwargs)

    if function.__closure__ is None:
        body = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
        body.__kwdefaults__ = function.__kwdefaults__
        vars(function).setdefault("__wrapped__", body)  # for its signature
        function.__kwdefaults__ = {"_body": sys.modules["torch"]._disable_dynamo(body)}
        function.__code__ = forward.__code__


class _ImportWatcher:
    """A finder that finds nothing, and so learns of each import without changing it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch._dynamo":
            _mark_code()


sys.meta_path.insert(0, _ImportWatcher())
