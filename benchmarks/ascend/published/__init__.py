"""Device timings that Huawei has published with their source, each kernel rebuilt in the tile language.

The figures are single profiler readings, from the samples that each module names.
"""

from benchmarks.ascend.published import (
    attention,
    banks,
    functions,
    products,
    quantised,
    queues,
    rows,
    transfers,
)

RUNS = (
    *transfers.RUNS,
    *banks.RUNS,
    *functions.RUNS,
    *rows.RUNS,
    *products.RUNS,
    *quantised.RUNS,
    *attention.RUNS,
    *queues.RUNS,
)
LAUNCH_BOUNDS = transfers.LAUNCH_BOUNDS
