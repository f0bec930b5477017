"""Whole models, from saved files, against OpenVINO, ONNX Runtime and llama.cpp."""

import os
from pathlib import Path

import platformdirs

# ONNX Runtime reads this as it is imported, and otherwise reports its use.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Each engine's converted models, and the figures of each row.
FOLDER = Path(os.environ.get("TILEWRIGHT_BENCH_DIR") or platformdirs.user_cache_dir("tilewright-bench"))
THREADS = len(os.sched_getaffinity(0))
CONTEXT = 1024

SAVED, COMPILED = "Saved plan", "torch.compile"
OPENVINO, ONNX_RUNTIME, LLAMA_CPP = "OpenVINO", "ONNX Runtime", "llama.cpp"
