"""Race whole models against OpenVINO, ONNX Runtime and llama.cpp. docs/performance.md has the method."""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.serving import COMPILED, FOLDER, LLAMA_CPP, ONNX_RUNTIME, OPENVINO, SAVED, report
from benchmarks.serving.workers import Encoding, Generating, Reading, Worker, convert

ENGINES = (SAVED, COMPILED, OPENVINO, ONNX_RUNTIME, LLAMA_CPP)
_VARIED = "MiniLM 60 shapes"
_ENCODERS = (
    "MiniLM 1x32",
    "MiniLM 16x128",
    _VARIED,
    "ViT-base",
    "Whisper-tiny",
    "Recommender 16",
    "Recommender 1024",
)
_WIDTHS = ("float32", "bfloat16", "int8", "int4")
_SUFFIXES = {SAVED: ".safetensors", OPENVINO: ".xml", ONNX_RUNTIME: ".onnx", LLAMA_CPP: ".gguf"}
_ROUNDS = 7
_PAUSE_SECONDS = 0.05  # for the last contender's threads to stop spinning

Figures = dict[str, dict[str, Any]]  # by engine


def _made(name: str, writer: str, *arguments: object) -> Path:
    if not (path := FOLDER / name.replace(" ", "-")).exists():
        Worker(convert, writer, *arguments, path).close()
    return path


def _file(model: str, engine: str, width: str) -> Path | None:
    """None if the engine cannot run the model at that width."""
    if engine == COMPILED:
        return FOLDER
    if (engine == LLAMA_CPP and model != "SmolLM2") or (engine == ONNX_RUNTIME and width == "bfloat16"):
        return None
    if width == "bfloat16" and engine == OPENVINO:  # which narrows as it loads
        width = "float32"
    name = f"{model} {width}{_SUFFIXES[engine]}"
    if model == "SmolLM2":
        return _made(name, "write_decoder", engine, width)
    return _made(name, "write_encoder", model, engine, width)


def _files(model: str, width: str, engines: list[str]) -> dict[str, Path]:
    return {engine: path for engine in engines if (path := _file(model, engine, width))}


def take_turns(rounds: Mapping[str, Callable[[int], Any]], count: int) -> dict[str, list[Any]]:
    results: dict[str, list[Any]] = {name: [] for name in rounds}
    for number in range(count):
        for name, run in rounds.items():
            time.sleep(_PAUSE_SECONDS)
            results[name].append(run(number))
    return results


def _race(workers: Mapping[str, Worker], count: int) -> dict[str, list[Any]]:
    return take_turns({name: partial(worker.call, "round") for name, worker in workers.items()}, count)


def _encode(row: str, width: str, engines: list[str], stack: ExitStack) -> Figures:
    reference, files = _made(f"{row}.npz", "write_reference", row), _files(row, width, engines)

    def started() -> dict[str, Worker]:
        make = partial(Worker, Encoding, row)
        return {x: stack.enter_context(closing(make(x, width, path, reference))) for x, path in files.items()}

    if row == _VARIED:  # an earlier process leaves what an engine keeps on disk
        for worker in started().values():
            worker.call("error")
            worker.close()
    times = _race(workers := started(), _ROUNDS)
    figures = {x: {"seconds": min(times[x]), "error": workers[x].call("error")} for x in workers}
    for engine, found in figures.items():
        if not found["error"] < (1e-4 if width == "float32" else 0.2):
            raise AssertionError(f"{engine} gave a wrong result: {found}")
        found |= {"first_seconds": times[engine][0]} if row == _VARIED else {}
    return figures


def _generate(width: str, engines: list[str], stack: ExitStack) -> Figures:
    text, files = _made("text.npz", "write_text"), _files("SmolLM2", width, engines)
    workers = {x: stack.enter_context(closing(Worker(Generating, x, width, files[x], text))) for x in files}
    reader = stack.enter_context(closing(Worker(Reading, files[SAVED].stat().st_size)))
    rates = _race(workers | {report.LIMIT: reader}, len(Generating.PROMPT_TOKENS))
    figures = {
        x: {"prompt": median(r[0] for r in rates[x]), "answer": median(r[1] for r in rates[x])} for x in files
    }
    return figures | {report.LIMIT: {"answer": median(rates[report.LIMIT])}}


def _judge(width: str, engines: list[str], stack: ExitStack) -> Figures:
    text, figures = _made("text.npz", "write_text"), {}
    for engine, path in _files("SmolLM2", width, [x for x in engines if x != COMPILED]).items():
        with closing(Worker(Generating, engine, width, path, text)) as worker:
            perplexity, divergence = worker.call("quality")
            agreement = worker.call("agreement")
        figures[engine] = {"perplexity": perplexity, "divergence": divergence, "agreement": agreement}
    return figures


def _start(model: str, width: str, engines: list[str], stack: ExitStack) -> Figures:
    files = _files(_VARIED if model == "MiniLM" else model, width, [x for x in engines if x != COMPILED])

    def answer(engine: str, number: int) -> tuple[float, float]:
        arguments = "encoder" if model == "MiniLM" else "decoder", engine, files[engine], width
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-m", "benchmarks.serving.engines", *arguments], stdout=subprocess.PIPE
        ) as process:
            peak_kib = int(process.stdout.readline())
            return time.perf_counter() - start, peak_kib / 1024

    for engine in files:
        answer(engine, 0)
    runs = take_turns({engine: partial(answer, engine) for engine in files}, 3)
    figures = {
        x: {"seconds": median(r[0] for r in runs[x]), "peak_mib": max(r[1] for r in runs[x])} for x in runs
    }
    figures[SAVED]["file_mib"] = files[SAVED].stat().st_size / 2**20
    return figures


def _rows() -> Iterator[tuple[str, Callable[[list[str], ExitStack], Figures]]]:
    for width in ("float32", "bfloat16"):
        yield from ((f"encode {row} {width}", partial(_encode, row, width)) for row in _ENCODERS)
    yield from ((f"generate {width}", partial(_generate, width)) for width in _WIDTHS)
    yield from ((f"judge {width}", partial(_judge, width)) for width in _WIDTHS)
    for model, width in (("MiniLM", "float32"), *(("SmolLM2", width) for width in _WIDTHS)):
        yield f"start {model} {width}", partial(_start, model, width)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--rows", default="", metavar="REGEX", help="of encode, generate, judge and start")
    parser.add_argument("--without", nargs="+", choices=ENGINES[1:], default=[])
    parser.add_argument("--write", action="store_true", help="put each row's latest figures in the docs")
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, measure in _rows():
        if re.search(arguments.rows, name):
            with ExitStack() as stack:
                figures = measure([x for x in ENGINES if x not in arguments.without], stack)
            (FOLDER / f"{name}.json").write_text(json.dumps(figures))
            for engine, found in figures.items():
                print(f"{name}, {engine}:", ", ".join(f"{x} {y:.4g}" for x, y in found.items()), flush=True)
    if arguments.write:
        paths = {name: FOLDER / f"{name}.json" for name, _ in _rows()}
        report.publish({name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()})


if __name__ == "__main__":
    main()
