"""Device timings that Huawei has published with their source, each kernel rebuilt in the tile language.

The figures are single profiler readings, from the samples that each module names.
"""

from benchmarks.ascend.published import banks, functions, products, rows, transfers

RUNS = (*transfers.RUNS, *banks.RUNS, *functions.RUNS, *rows.RUNS, *products.RUNS)
LAUNCH_BOUNDS = transfers.LAUNCH_BOUNDS
