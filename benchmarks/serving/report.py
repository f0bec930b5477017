"""The serving figures as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from statistics import geometric_mean
from typing import Any

from benchmarks.serving import COMPILED, LLAMA_CPP, ONNX_RUNTIME, OPENVINO, SAVED

LIMIT = "Limit"
_PEERS = (OPENVINO, ONNX_RUNTIME, LLAMA_CPP)

Rows = Mapping[str, Mapping[str, Mapping[str, Any]]]  # by row and engine


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *lines))


def _cells(row: Mapping[str, Any], engines: Sequence[str], form: str) -> list[str]:
    return [form.format(**row[engine]) if engine in row else "" for engine in engines]


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.{0 if seconds >= 0.1 else 2 if seconds < 0.01 else 1}f}"


def _encoders(rows: Rows, width: str) -> str:
    """An engine has columns if it ran every row."""
    rows = {name.removesuffix(f" {width}"): row for name, row in rows.items() if name.endswith(width)}
    ours, peers = (
        [engine for engine in side if all(engine in row for row in rows.values())]
        for side in ((SAVED, COMPILED), _PEERS)
    )
    engines, lines, gains = (*ours, *peers), [], []
    for name, row in rows.items():
        errors = _cells(row, (SAVED, OPENVINO), "{error:.1e}" if width == "float32" else "{error:.2%}")
        for figure, note in (("seconds", ""), ("first_seconds", ", first pass")):
            if figure in row[SAVED]:
                gains.append([min(row[x][figure] for x in peers) / row[engine][figure] for engine in ours])
                times = (_milliseconds(row[engine][figure]) for engine in engines)
                lines.append([name + note, *times, *(f"{x:.2f}" for x in gains[-1]), *errors])
    for label, pick in (("**Geometric mean**", geometric_mean), ("**Worst row**", min)):
        lines.append(
            [label, *[""] * len(engines), *(f"{pick(x):.2f}" for x in zip(*gains, strict=True)), "", ""]
        )
    labels = ["Plan's gain", "Compiled gain"][: len(ours)]
    return _table([f"{width}, ms", *engines, *labels, "Plan's error", "OpenVINO's"], lines)


def _generation(rows: Rows) -> str:
    engines, lines = (SAVED, COMPILED, *_PEERS), []
    for figure in ("answer", "prompt"):
        for width, row in rows.items():
            rates = {engine: found[figure] for engine, found in row.items() if figure in found}
            gain = rates[SAVED] / max(rates.get(peer, 0) for peer in _PEERS)
            share = f"{rates[SAVED] / rates[LIMIT]:.0%}" if LIMIT in rates else ""
            lines.append(
                [f"{width}, {figure}", *_cells(row, engines, f"{{{figure}:.0f}}"), f"{gain:.2f}", share]
            )
    return _table(["Tokens a second", *engines, "Plan's gain", "Of read limit"], lines)


def _quality(rows: Rows) -> str:
    engines, form = (SAVED, *_PEERS), "{perplexity:.2f}; {divergence:.4f}; {agreement}"
    lines = [
        [width, *(x.replace("-0.0000", "0.0000") for x in _cells(row, engines, form))]
        for width, row in rows.items()
    ]
    return _table(["Weights", *engines], lines)


def _start(rows: Rows) -> str:
    engines, form = (SAVED, *_PEERS), "{seconds:.2f} s, {peak_mib:.0f} MiB"
    lines = [
        [name, f"{row[SAVED]['file_mib']:.0f} MiB", *_cells(row, engines, form)] for name, row in rows.items()
    ]
    return _table(["Model", "Our file", *engines], lines)


def publish(rows: Rows) -> None:
    from benchmarks import tables

    def of(kind: str) -> Rows:
        return {name.removeprefix(f"{kind} "): row for name, row in rows.items() if name.startswith(kind)}

    packages = ", ".join(
        f"{x} {version(x)}"
        for x in ("openvino", "nncf", "onnxruntime", "onnxruntime-genai", "llama-cpp-python")
    )
    tables.publish("serving hardware", f"{tables.hardware().removesuffix('.')}, {packages}.")
    tables.publish("encoders", "\n\n".join(_encoders(of("encode"), x) for x in ("float32", "bfloat16")))
    tables.publish("generation", _generation(of("generate")))
    tables.publish("quality", _quality(of("judge")))
    tables.publish("start", _start(of("start")))
