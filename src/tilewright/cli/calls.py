"""From the words of a command line to a call of an operator or of a function in the user's file."""

import difflib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright.api import saved
from tilewright.api.models import Slot
from tilewright.cli import files, spelling
from tilewright.ir.dtypes import DType
from tilewright.ir.layout import Layout
from tilewright.ir.sizes import dims_of, substituted

OPERATORS = (
    *("broadcast_to", "tile", "contiguous", "copy", "view_copy", "matmul", "attention"),
    *("layer_norm", "rms_norm", "softmax", "log_softmax", "logsumexp", "rsqrt", "erf", "sigmoid"),
)

# Of those operators.
_ARRAY_PARAMETERS = {"x", "weight", "bias", "a", "b", "q", "k", "v", "mask", "dst", "src", "out"}
_KEYWORD = re.compile(r"([^\W\d]\w*)[=\N{FULLWIDTH EQUALS SIGN}](.*)", re.DOTALL)
_PLANS_OWN = ("target", "template", "disable")


@dataclass(frozen=True)
class Invocation:
    """Its arrays are NumPy's where they were read from files, and specs where only a shape was given."""

    operator: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    file: Path | None = None  # that the function came from
    precision: str | None = None

    @property
    def own_target(self) -> Any:
        return getattr(self.operator, "target", "cpu")

    @property
    def specs(self) -> list[Layout]:
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, Layout)]

    def plan(
        self, target: Any, template: str | None, disable: Iterable[str], tiling: Sequence[str] = ()
    ) -> tw.Plan:
        names = [name.strip() for names in disable for name in names.split(",")]
        kwargs = self.kwargs if self.precision is None else {**self.kwargs, "precision": self.precision}
        if tiling:
            if "tiling" in inspect.signature(self.operator).parameters:
                raise tw.ArgumentError("the function has a tiling of its own: rename it to use --tiling")
            kwargs = {**kwargs, "tiling": _tiling_fields(tiling)}
        with _blaming(self.file):
            return tw.plan(
                self.operator, *self.args, target=target, template=template, disable=names, **kwargs
            )

    def run(self, plan: tw.Plan) -> Any:
        with _blaming(self.file):
            return plan(*self.args, **self.kwargs)


def _tiling_fields(texts: Sequence[str]) -> dict[str, int]:
    fields = {}
    for text in filter(None, re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", ",".join(texts)))):
        if (match := re.fullmatch(r"(\w+)=([0-9]{1,18})", text)) is None:
            raise tw.ArgumentError(f"--tiling takes FIELD=NUMBER, as in base_m=128, not {text!r}")
        fields[match[1]] = int(match[2])
    return fields


def parse(
    name: str, words: Sequence[str], dtype: str, precision: str | None = None, dims: Mapping[str, int] = {}
) -> Invocation:
    """`dtype` is that of the shapes that name none. An extent may be one of the `dims`."""
    if name.lower().endswith(".safetensors"):
        return _saved_call(Path(name).expanduser(), words, precision)
    operator, file = _load(name) if ".py" in name.lower() else (_operator(name), None)
    signature = inspect.signature(operator)
    plans_own = _PLANS_OWN if "precision" in signature.parameters else (*_PLANS_OWN, "precision")
    if precision is not None and "precision" not in plans_own:
        raise tw.ArgumentError(
            f"{name} has a precision of its own: give the plan's as @tw.fuse(precision=...)"
        )
    positions = iter(signature.parameters)
    default_dtype = spelling.dtype(dtype)
    args, kwargs = [], {}
    for word in spelling.rejoined(words, files.exists):
        if re.match(r"--|-[A-Za-z]$", word):
            raise tw.ArgumentError(f"there is no option {word}; an operator's arguments are NAME=VALUE")
        keyword, text = _keyword_and_text(word, signature)
        if keyword in plans_own or keyword in kwargs:
            fix = "is given twice" if keyword in kwargs else f"is an option: write --{keyword} {text}"
            raise tw.ArgumentError(f"{keyword} {fix}")
        if file is None:
            is_array = (keyword or next(positions, "")) in _ARRAY_PARAMETERS and text.lower() != "none"
        else:
            is_array = _looks_like_array(text, is_named=keyword is not None)
            is_array |= bool(dims_of(spelling.integers(text.partition(":")[0], dims))) if dims else False
        argument = _argument(text, is_array, default_dtype, dims)
        if file is None and isinstance(argument, str):
            raise tw.ArgumentError(f"{word!r}: expected a number, a list of integers, true, false or none")
        if keyword is None:
            args.append(argument)
        else:
            kwargs[keyword] = argument
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(parameter for parameter in signature.parameters if parameter not in _PLANS_OWN)
        raise tw.ArgumentError(f"{name}: {error}; it takes {takes or 'nothing'}") from None
    return Invocation(operator, tuple(args), kwargs, file, precision)


def _saved_call(path: Path, words: Sequence[str], precision: str | None) -> Invocation:
    """Words are the plan's arrays, in order or by name, or NAME=N for a dimension. Others are specs."""
    description, model = saved.read(path)
    layouts = list(description.arguments)
    dims = {dim.name: dim for dim in dims_of(layouts)}
    slots = {name: tree.position for name, tree in model.parameters.items() if isinstance(tree, Slot)}
    given: dict[int, Any] = {}
    sizes = {}
    for word in spelling.rejoined(words, files.exists):
        keyword, text = _keyword_and_text(word, inspect.signature(model))
        if keyword in dims and type(size := spelling.value(text)) is int:
            if not dims[keyword].min <= size <= dims[keyword].max:
                raise tw.ArgumentError(f"{word}: {path} serves {dims[keyword].min} to {dims[keyword].max}")
            sizes[dims[keyword]] = size
            continue
        position = len(given) if keyword is None else slots.get(keyword, len(layouts))
        if position >= len(layouts) or position in given:
            takes = ", ".join([*model.parameters, *(f"{name}=N" for name in dims)])
            raise tw.ArgumentError(f"{word!r} has no place: {path} takes {takes or 'nothing'}")
        given[position] = _argument(text, True, layouts[position].dtype)
    arrays = [given.get(position, layout) for position, layout in enumerate(substituted(layouts, sizes))]
    for slot in (x for x in model.parameters.values() if isinstance(x, Slot) and x.is_count):
        if type(count := arrays[slot.position].shape[0]) is int:
            arrays[slot.position] = count
    return Invocation(model, model.arguments(arrays), {}, precision=precision)


def _keyword_and_text(word: str, signature: inspect.Signature) -> tuple[str | None, str]:
    """`weight=w.npy` has a keyword. `lr=0.1/x.npy`, in a folder named after an experiment, has none."""
    if (match := _KEYWORD.fullmatch(word)) is None:
        return None, word
    keyword, text = match.groups()
    is_parameter = keyword in signature.parameters
    if is_parameter and files.exists(word) and files.exists(text):
        raise tw.ArgumentError(
            f"{word!r} could name either of two files: write ./{word} or {keyword}=./{text}"
        )
    is_path = files.exists(word) or (files.is_reference(word) and not is_parameter and not files.exists(text))
    return (None, word) if is_path else (keyword, text)


def _looks_like_array(text: str, is_named: bool) -> bool:
    """A user's function does not say which arguments are arrays, and `768` could be either."""
    if is_named:
        text = spelling.normalised(text)
        return re.match(r"[\w.]*\[|[-\d^]+[xX*]|([({\d]|torch\.Size).*(:|\.T$)", text) is not None
    value = spelling.value(text)
    return isinstance(value, str | tuple) or (type(value) is int and value >= 0)


def _argument(text: str, is_array: bool, default_dtype: DType, dims: Mapping[str, int] = {}) -> Any:
    if files.is_reference(text):
        return files.read(text)
    if not is_array:
        return spelling.value(text, dims)
    layout = spelling.layout(text, default_dtype, dims)
    if layout is None:
        raise tw.ArgumentError(
            f"{text!r} is neither a shape, such as 8x768 or 8x768:fp16, nor a file that ends in "
            + ", ".join(files.SUFFIXES)
        )
    return layout


def _operator(name: str) -> Callable[..., Any]:
    """`layer_norm`, `layer-norm` and `LayerNorm` are one."""
    by_letters = {known.replace("_", ""): known for known in OPERATORS}
    letters = re.sub("[-_]", "", name.lower().removeprefix("tw."))
    if letters not in by_letters:
        close = difflib.get_close_matches(letters, by_letters, n=1)
        hint = f" Did you mean {by_letters[close[0]]}?" if close else ""
        raise tw.ArgumentError(
            f"there is no operator {name!r}.{hint} Name one of {', '.join(OPERATORS)}, or FILE.py:FUNCTION."
        )
    operator: Callable[..., Any] = getattr(tw, by_letters[letters])
    return operator


def _load(reference: str) -> tuple[tw.Fused, Path]:
    """Import `FILE.py:FUNCTION` as a script is run, with its folder on the path, but not as `__main__`."""
    match = re.fullmatch(r"(.*\.py)::?(\w+)", reference)
    if match is None:
        raise tw.ArgumentError(f"{reference!r} does not name a function: write FILE.py:FUNCTION")
    file, name = Path(match[1]).expanduser().absolute(), match[2]
    if not file.is_file():
        raise tw.ArgumentError(f"there is no file {match[1]}")
    spec = importlib.util.spec_from_file_location(f"_tilewright_file_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.parent))
    with _blaming(file):
        spec.loader.exec_module(module)
    function = getattr(module, name, None)
    if not callable(function):
        own = [key for key, item in vars(module).items() if getattr(item, "__module__", "") == spec.name]
        raise tw.ArgumentError(f"{match[1]} has no function {name!r}; it has {', '.join(own) or 'none'}")
    return function if isinstance(function, tw.Fused) else tw.fuse(function), file


@contextmanager
def _blaming(file: Path | None) -> Iterator[None]:
    """Report an exception of the user's own code by its line. What that code prints stays out of results."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except tw.Error:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        if frames:
            line, problem = frames[-1].lineno, str(error)
        elif isinstance(error, SyntaxError):
            line, problem = error.lineno, error.msg
        else:
            raise
        raise tw.ArgumentError(f"{file}:{line or 1}: {type(error).__name__}: {problem}") from None
