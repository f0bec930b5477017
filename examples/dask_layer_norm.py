"""Normalise a chunked array on a Dask cluster, with an operator and a fused function as its tasks."""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import tilewright as tw


@tw.fuse
def swish_norm(x, gain):
    y = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6) * gain
    return y / (1 + np.exp(-y))


def main() -> None:
    # A norm needs whole rows, so only the first axis is split.
    x = da.random.default_rng(0).standard_normal((8192, 768), dtype=np.float32, chunks=(1024, -1))
    gain = np.linspace(0.5, 1.5, 768, dtype=np.float32)
    meta = np.empty((0, 0), np.float32)  # or Dask would try the function on empty blocks to find the dtype
    normalised = x.map_blocks(tw.layer_norm, weight=gain, meta=meta)
    activated = x.map_blocks(swish_norm, gain=gain, meta=meta)

    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        client.run(tw.set_num_threads, 1)  # Dask already gives each core a worker
        data, normalised, activated = da.compute(x, normalised, activated)

    exact = data.astype(np.float64)
    centred = exact - exact.mean(-1, keepdims=True)
    expected = centred / np.sqrt(exact.var(-1, keepdims=True) + 1e-5) * gain
    np.testing.assert_allclose(normalised, expected, rtol=2e-5, atol=2e-5)
    np.testing.assert_allclose(activated, swish_norm.__wrapped__(exact, gain), rtol=2e-5, atol=2e-5)
    print(f"{x.npartitions} blocks on 2 workers agree with NumPy")


if __name__ == "__main__":
    main()
