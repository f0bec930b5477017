"""A double-buffered add in the tile language: build it, check it on data, and see where its time goes."""

import numpy as np

from tilewright import ascend as asc


def build_add(target: str) -> asc.Program:
    with asc.Builder("add", target) as k:
        n, tile = k.param("n"), k.param("tile")
        x, y, z = k.input("x", np.float32, n), k.input("y", np.float32, n), k.output("z", np.float32, n)
        xs, ys, zs = (k.buffer(name, np.float32, tile, slots=2) for name in ("xs", "ys", "zs"))
        share = k.let("share", asc.ceil_div(n, k.block_count * tile) * tile)
        first = k.let("first", k.block_index * share)
        with k.loop("start", first, asc.minimum(first + share, n), tile) as start:
            turn = k.let("turn", start // tile)  # consecutive tiles use alternate slots
            count = k.let("count", asc.minimum(tile, n - start))
            asc.data_copy_pad(xs.slot(turn), x[start], count * 4)
            asc.data_copy_pad(ys.slot(turn), y[start], count * 4)
            asc.add(zs.slot(turn), xs.slot(turn), ys.slot(turn), count)
            asc.data_copy_pad(z[start], zs.slot(turn), count * 4)
    return k.build()  # places the buffers, and adds mutexes or flags


def main() -> None:
    n = 1_000_003
    x, y = np.random.default_rng(0).random((2, n), np.float32)
    for target in ("ascend950", "ascend910b"):
        program = build_add(target)
        launch = asc.Launch(program, program.chip.vector_cores, n=n, tile=4096)
        z = np.empty_like(x)
        launch.run(x, y, z)  # raises on a race, an overflow, an uninitialised read, ...
        np.testing.assert_array_equal(z, x + y)
        print(program, launch.profile(), sep="\n", end="\n\n")


if __name__ == "__main__":
    main()
