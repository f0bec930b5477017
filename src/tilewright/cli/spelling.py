"""Shapes, dtypes, views and plain values, as people type them."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tilewright.ir.dtypes import DType, as_dtype
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.layout import Layout, spec
from tilewright.ir.sizes import dim

_SEPARATOR = re.compile(r"\s*[,xX*]\s*|\s+")
_INTEGER = re.compile(r"(-?\d{1,30})(?:\^(\d{1,2}))?")
_PRINTED_SHAPE = re.compile(r"(?:torch\.Size|TensorShape)\((.*)\)")
# Nobody writes an extent as 024, or parts a shape with both commas and crosses.
_THOUSANDS = re.compile(r"\d[, ]0\d\d\b|\d,\d{3} *[xX*]|[xX*] *\d+,\d{3}\b")
_COLON = re.compile("(?<!:):(?!:)")  # not the two of ge::DT_FLOAT16
_DTYPE_FIRST = re.compile(r"([A-Za-z][\w.]*)\s*(\[.*?\])(.*)")
_WORDS = {"true": True, "false": False, "none": None}

# What an input method for Chinese, or a typeset page, has in place of ASCII.
_ASCII = {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)} | {
    ord("\N{IDEOGRAPHIC COMMA}"): ",",
    ord("\N{LEFT BLACK LENTICULAR BRACKET}"): "[",
    ord("\N{RIGHT BLACK LENTICULAR BRACKET}"): "]",
    ord("\N{MULTIPLICATION SIGN}"): "x",
    ord("\N{MINUS SIGN}"): "-",
}

# NumPy counts the width in "f16" and "i8" in bytes, and everybody else in bits.
_DTYPE_NAMES = {
    "float": "float32",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{sign[0]}{bits}": f"{sign}{bits}" for sign in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def normalised(text: str) -> str:
    """With ASCII's punctuation, and `^` for a power."""
    return text.translate(_ASCII).replace("**", "^")


def rejoined(words: Iterable[str], is_whole: Callable[[str], bool]) -> Iterator[str]:
    """Undo the shell's splitting of an unquoted `[8, 768]` or `8, 768`."""
    pending = ""
    for word in words:
        pending += word
        text = normalised(pending)
        is_open = text.endswith(",") or sum(map(text.count, "[({")) > sum(map(text.count, "])}"))
        if is_open and not is_whole(pending):
            pending += " "
        else:
            yield pending
            pending = ""
    if pending:
        yield pending.rstrip()


def integers(text: str, dims: Mapping[str, int] = {}) -> tuple[int, ...] | None:
    """`8x768`, `8,768`, `[8, 768]`, `torch.Size([768])` or `2^20x4`; None if the text is anything else."""
    inner = normalised(text).strip()
    if match := _PRINTED_SHAPE.fullmatch(inner):
        inner = match[1]
    if inner[:1] + inner[-1:] in ("[]", "()", "{}"):
        inner = inner[1:-1].strip()
        if not inner:
            return ()
    names = sorted(dims, key=len, reverse=True)
    if names:  # a name may hold an x, which would be taken for a separator
        inner = re.sub("|".join(names), lambda match: f"@{names.index(match[0])}", inner)
    numbers, marks = [], {f"@{position}": dims[name] for position, name in enumerate(names)}
    for part in _SEPARATOR.split(inner.removesuffix(",")):
        if part in marks:
            numbers.append(marks[part])
        elif match := _INTEGER.fullmatch(part):
            numbers.append(int(match[1]) ** int(match[2] or 1))
        else:
            return None
    if _THOUSANDS.search(inner):
        raise ArgumentError(
            f"{text!r} seems to have a thousands separator, and would be read as {numbers}: "
            "write each number in plain digits, as in 1024x768"
        )
    return None if "," in inner.removesuffix(",") and re.search("[xX]", inner) else tuple(numbers)


def dimensions(texts: Iterable[str]) -> dict[str, int]:
    """Each text is `NAME`, `NAME=MAX` or `NAME=MIN..MAX`."""
    dims = {}
    for text in texts:
        name, _, limits = (part.strip() for part in normalised(text).partition("="))
        bounds = [integers(part) or () for part in limits.split("..")] if limits else []
        if len(bounds) > 2 or any(len(bound) != 1 for bound in bounds):
            raise ArgumentError(f"--dim takes NAME, NAME=MAX or NAME=MIN..MAX, not {text!r}")
        if name in dims or name.lower() == "x":
            raise ArgumentError(
                f"--dim {name}: " + ("it is given twice" if name in dims else "x parts a shape")
            )
        dims[name] = dim(name, *(bound for (bound,) in reversed(bounds)))
    return dims


def dtype(text: str) -> DType:
    name = re.sub(r"^(numpy|j?np)\.", "", normalised(text).strip().lower())
    name = _DTYPE_NAMES.get(name, name)
    if re.fullmatch(r"[a-z][\w.:]{2,}", name):  # not NumPy's one-letter codes, which a slip would hit
        with suppress(ArgumentTypeError):
            if (found := as_dtype(name)).itemsize and not found.hasobject:
                return found
    raise ArgumentError(f"{text!r} is not a dtype such as fp32, fp16, bf16, float64, int8 or bool")


def value(text: str, dims: Mapping[str, int] = {}) -> Any:
    """A number, a truth value, None, a tuple of integers or any Python literal; failing those, the text."""
    plain = normalised(text).strip()
    if plain.lower() in _WORDS:
        return _WORDS[plain.lower()]
    if plain != "{}" and (numbers := integers(text, dims)) is not None:
        return numbers[0] if _INTEGER.fullmatch(plain) else numbers
    with suppress(ValueError):
        return float(plain)
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    return text


def layout(text: str, default_dtype: DType, dims: Mapping[str, int] = {}) -> Layout | None:
    """`SHAPE[:DTYPE][:VIEW]` or `DTYPE[SHAPE][:VIEW]`; None if the text does not start with a shape."""
    text = normalised(text)
    if match := _DTYPE_FIRST.fullmatch(text):
        text = f"{match[2]}:{match[1]}{match[3]}"
    first, *fields = _COLON.split(re.sub(r"\.T$", ":T", text))
    if (shape := integers(first, dims)) is None:
        return None
    named, views = dtype_and_views(fields)
    result = spec(shape, named or default_dtype)
    for view in views:
        if view.startswith("strides="):
            result = spec(result.shape, result.dtype, _integers_of(view))
        else:
            order = permutation(view, result.ndim)
            result = Layout(
                tuple(result.shape[i] for i in order), tuple(result.strides[i] for i in order), result.dtype
            )
    return result


def dtype_and_views(fields: Sequence[str]) -> tuple[DType | None, list[str]]:
    """Sort what follows a shape or a file."""
    views = [field for field in fields if field == "T" or "=" in field]
    dtypes = [dtype(field) for field in fields if field not in views]
    if len(dtypes) > 1:
        raise ArgumentError(f"an array has one dtype, not {' and '.join(map(str, dtypes))}")
    return next(iter(dtypes), None), views


def permutation(view: str, rank: int) -> tuple[int, ...]:
    """The order of axes that `T` or `permute=0,2,1` stands for."""
    if view == "T":
        return tuple(reversed(range(rank)))
    if not view.startswith("permute="):
        raise ArgumentError(f"{view!r} is not a view: write T, permute=0,2,1 or, after a shape, strides=4,32")
    order = tuple(axis + rank * (axis < 0) for axis in _integers_of(view))
    if sorted(order) != list(range(rank)):
        raise ArgumentError(f"{view} must name each of the array's {rank} axes once, counting from 0")
    return order


def _integers_of(view: str) -> tuple[int, ...]:
    numbers = integers(view.partition("=")[2])
    if numbers is None:
        raise ArgumentError(f"{view!r} must end in integers, such as 0,2,1")
    return numbers
