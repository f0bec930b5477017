"""LayerNorm, scheduled by hand in the tile language: the baseline that the fused kernel is held to.

The arithmetic is that of `tw.layer_norm`: a first mean, then the mean and the mean square of the deviations
from it. The schedule knows what a compiler may not assume. The row length is a constant, the first mean and
the variance need no true division, and on the 950 a whole tile is one VF. Rows must fit in UB.
"""

import functools
from types import SimpleNamespace

import numpy as np

import tilewright as tw
from tilewright import ascend as asc

LANES = 64  # float32 elements in a register, or in a repeat
UNROLL = 4
LARGEST = float(np.finfo(np.float32).max)


def round_up(value, multiple):
    return -(-value // multiple) * multiple


def normalise_in_registers(ub, rows, columns, pitch, eps):
    """Three sweeps over the tile. Between them, the statistics of 64 rows share each register."""
    registers = -(-columns // LANES)
    trips = (registers - 1) // UNROLL
    last = range(trips * UNROLL, registers)
    with asc.vector_function("layer_norm") as v:
        tail = v.mask(columns - (registers - 1) * LANES)

        def add_up(row, terms):
            """Reduce `terms(x)` along a row. Of each pair of results, the second is squared first."""

            def add_group(totals, values):
                for kind, (total, parts) in enumerate(zip(totals, zip(*values, strict=True), strict=True)):
                    if kind:
                        squares = v.mul(parts[0], parts[0])
                        for part in parts[1:]:
                            squares = v.mul_add(part, part, squares)
                        parts = [squares]
                    while len(parts) > 1:
                        parts = [*parts[2:], v.add(*parts[:2])]
                    v.accumulate(total, parts[0])

            def at(lane):
                return terms(v.load(ub.x[row * pitch + lane]))

            ends = [v.mul(x, x) if kind else x for kind, x in enumerate(at(last[-1] * LANES))]
            if registers == 1:
                return [v.reduce("sum", end, tail) for end in ends]
            totals = [v.accumulator("sum") for _ in ends]
            for total, end in zip(totals, ends, strict=True):
                v.accumulate(total, end, tail)
            if trips:
                with v.loop("i", trips) as i:
                    add_group(totals, [at(i * (UNROLL * LANES) + n * LANES) for n in range(UNROLL)])
            if len(last) > 1:
                add_group(totals, [at(n * LANES) for n in last[:-1]])
            return [v.reduce("sum", total) for total in totals]

        with v.loop("row", rows) as row:
            (total,) = add_up(row, lambda x: [x])
            v.store_first(ub.estimate[row], v.mul(total, 1 / columns))
        v.barrier()
        with v.loop("row", rows) as row:
            estimate = v.load_broadcast(ub.estimate[row])
            total, squares = add_up(row, lambda x: [v.sub(x, estimate)] * 2)
            v.store_first(ub.error[row], total)
            v.store_first(ub.squares[row], squares)
        v.barrier()
        one, length = v.duplicate(1.0), v.duplicate(float(columns))
        with v.loop("i", asc.ceil_div(rows, LANES)) as i:
            # Only this quotient must be exact, for a constant row to give exactly 0.
            error = v.div(v.load(ub.error[i * LANES]), length, precise=True)
            mean_square = v.mul(v.load(ub.squares[i * LANES]), 1 / columns)
            variance = v.max(v.sub(mean_square, v.min(v.mul(error, error), LARGEST)), 0.0)
            v.store(ub.error[i * LANES], error)
            v.store(ub.rstd[i * LANES], v.div(one, v.sqrt(v.add(variance, eps))))
        v.barrier()

        def parameters(lane):
            return v.load(ub.gamma[lane]), v.load(ub.beta[lane])

        def finish(row, statistics, lane, gamma, beta, mask=None):
            estimate, error, rstd = statistics
            centred = v.sub(v.sub(v.load(ub.x[row * pitch + lane]), estimate), error)
            v.store(ub.y[row * pitch + lane], v.mul_add(v.mul(centred, rstd), gamma, beta), mask)

        held = {n: parameters(n * LANES) for n in range(max(0, registers - 8), registers)}
        with v.loop("row", rows) as row:
            statistics = [v.load_broadcast(each[row]) for each in (ub.estimate, ub.error, ub.rstd)]
            if registers > len(held):
                with v.loop("i", registers - len(held)) as i:
                    finish(row, statistics, i * LANES, *parameters(i * LANES))
            for n, (gamma, beta) in held.items():
                finish(row, statistics, n * LANES, gamma, beta, tail if n == registers - 1 else None)


def normalise_in_calls(k, ub, rows, columns, pitch, eps, by_row):
    """Plain calls. A value for each row is spread over a block by Brcb, and read with a stride of 0."""
    whole, rest = divmod(columns, LANES)

    def sweep(call, *operands, accumulates=False):
        """Each operand is (tensor, elements from row to row, from one 64 lanes to the next, block stride)."""
        tensors, row_steps, group_steps, blocks = zip(*operands, strict=True)

        def run(row, group, mask, times, steps):
            starts = (t[row * r + group * g] for t, r, g in zip(tensors, row_steps, group_steps, strict=True))
            call(*starts, asc.Repeats(mask, times, [step // 8 for step in steps], blocks))

        if by_row:
            with k.loop("row", rows, independent=True) as row:
                run(row, 0, LANES, whole, group_steps)
        elif whole:
            with k.loop("group", whole, independent=not accumulates) as group:
                run(0, group, LANES, rows, row_steps)
        if rest and pitch // 8 <= 255:
            run(0, whole, rest, rows, row_steps)
        elif rest:
            with k.loop("row", rows, independent=True) as row:
                run(row, whole, rest, 1, group_steps)

    def tile(tensor):
        return tensor, pitch, LANES, 1

    def spread(tensor):
        asc.brcb(ub.blocks, tensor, asc.ceil_div(rows, 8))
        return ub.blocks, 8, 0, 0

    def add_up(dst, tensor):
        if columns <= LANES:
            asc.reduce_repeat(dst, tensor, "sum", columns, rows, pitch // 8)
            return
        partial = (ub.partial, LANES, 0, 1)
        asc.duplicate(ub.partial, 0.0, rows * LANES)
        sweep(asc.add, partial, tile(tensor), partial, accumulates=True)
        asc.reduce_repeat(dst, ub.partial, "sum", LANES, rows)

    # Float32 needs no tile of its own: the output holds the deviations, and the input their squares.
    is_narrow = ub.x.dtype != np.float32
    x, work, spare = (ub.wide, ub.wide, ub.spare) if is_narrow else (ub.x, ub.y, ub.x)
    if is_narrow:
        asc.cast(x, ub.x, rows * pitch)
    add_up(ub.estimate, x)
    asc.muls(ub.estimate, ub.estimate, 1 / columns, rows)
    sweep(asc.sub, tile(work), tile(x), spread(ub.estimate))
    if pitch == columns or is_narrow:  # nothing has written the padding of the output
        asc.mul(spare, work, work, rows * pitch)
    else:
        sweep(asc.mul, tile(spare), tile(work), tile(work))
    add_up(ub.error, work)
    add_up(ub.squares, spare)
    asc.div(ub.error, ub.error, ub.length, rows)
    asc.mul(ub.rstd, ub.error, ub.error, rows)
    asc.muls(ub.squares, ub.squares, 1 / columns, rows)
    asc.mins(ub.rstd, ub.rstd, LARGEST, rows)
    asc.sub(ub.rstd, ub.squares, ub.rstd, rows)
    asc.maxs(ub.rstd, ub.rstd, 0.0, rows)
    asc.adds(ub.rstd, ub.rstd, eps, rows)
    asc.sqrt(ub.rstd, ub.rstd, rows)
    asc.div(ub.rstd, ub.one, ub.rstd, rows)
    sweep(asc.sub, tile(work), tile(work), spread(ub.error))
    sweep(asc.mul, tile(work), tile(work), spread(ub.rstd))
    sweep(asc.mul, tile(work), tile(work), (ub.gamma, 0, LANES, 1))
    sweep(asc.add, tile(work), tile(work), (ub.beta, 0, LANES, 1))
    if is_narrow:
        asc.cast(ub.y, work, rows * pitch)


@functools.cache
def build(chip, dtype, columns, by_row, bypass_l2):
    item_bytes, in_registers = dtype.itemsize, chip.has_vector_registers
    pitch = round_up(columns, 32 // item_bytes)
    with asc.Builder("layer_norm", chip) as k:
        total_rows, tile_rows, eps = k.param("rows"), k.param("tile_rows"), k.param("eps", float)
        x = k.input("x", dtype, total_rows * columns, bypass_l2=bypass_l2)
        gamma, beta = k.input("weight", dtype, columns), k.input("bias", dtype, columns)
        y = k.output("y", dtype, total_rows * columns)

        def tile(name, dtype, slots=1):
            # A VF reads whole registers. On A2, tiles start half a bank period from what meets them.
            return k.buffer(
                name, dtype, asc.align_up(tile_rows * pitch + LANES * in_registers, 256), slots=slots
            )

        def small(name, count, dtype=np.float32):
            return k.buffer(name, dtype, asc.align_up(count + 128, 256))[256 // np.dtype(dtype).itemsize]

        xs, ys, ub = tile("xs", dtype, 2), tile("ys", dtype, 2), SimpleNamespace()
        for name in ("estimate", "error", "squares", "rstd"):
            setattr(ub, name, small(name, asc.align_up(tile_rows, LANES)))
        ub.gamma, ub.beta = small("gamma", round_up(columns, LANES)), small("beta", round_up(columns, LANES))
        if not in_registers:
            ub.blocks, ub.partial = (
                small("blocks", asc.align_up(tile_rows, 8) * 8),
                small("partial", tile_rows * LANES),
            )
            ub.one, ub.length = small("one", tile_rows), small("length", tile_rows)
            asc.duplicate(ub.one, 1.0, tile_rows)
            asc.duplicate(ub.length, float(columns), tile_rows)
            if dtype != np.float32:
                ub.wide, ub.spare = tile("wide", np.float32), tile("spare", np.float32)
        staged = ub.gamma, ub.beta
        if dtype != np.float32:
            staged = small("gamma16", columns, dtype), small("beta16", columns, dtype)

        def move(dst, src, rows):
            if pitch == columns:
                asc.data_copy_pad(dst, src, rows * (columns * item_bytes))
            else:
                asc.data_copy_pad(dst, src, columns * item_bytes, block_count=rows)

        # Rows are dealt one by one, so no core has more than one more than another.
        each, extra = total_rows // k.block_count, total_rows % k.block_count
        first = k.let("first", k.block_index * each + asc.minimum(k.block_index, extra))
        share = k.let("share", each + (k.block_index < extra))
        with k.loop("turn", asc.ceil_div(share, tile_rows)) as turn:
            start = k.let("start", (first + turn * tile_rows) * columns)
            rows = k.let("count", asc.minimum(tile_rows, share - turn * tile_rows))
            ub.x, ub.y = xs.slot(turn), ys.slot(turn)
            move(ub.x, x[start], rows)
            with k.when(turn == 0):  # behind the first tile, which is needed sooner
                for narrow, source in zip(staged, (gamma, beta), strict=True):
                    asc.data_copy_pad(narrow, source, columns * item_bytes)
                if dtype != np.float32:
                    asc.cast(ub.gamma, staged[0], columns)
                    asc.cast(ub.beta, staged[1], columns)
            if in_registers:
                normalise_in_registers(ub, rows, columns, pitch, eps)
            else:
                normalise_in_calls(k, ub, rows, columns, pitch, eps, by_row)
            move(y[start], ub.y, rows)
    return k.build()


def layer_norm(target, dtype, rows, columns, eps=1e-5):
    """The launch with the best block count and tile in the timing model. Run it on (x, weight, bias, y)."""
    chip, dtype, launches = asc.chip(target), np.dtype(dtype), []
    bypass_l2 = 2 * rows * columns * dtype.itemsize > chip.l2_bytes and columns * dtype.itemsize >= 512
    for blocks in {min(rows, -(-chip.vector_cores * eighths // 8)) for eighths in (1, 2, 3, 4, 6, 8)}:
        if blocks < chip.vector_cores and rows * columns > 2**22:
            continue
        share, found = -(-rows // blocks), []
        for tile_rows in sorted(
            {-(-share // turns) for turns in range(1, min(share, 4096) + 1)}, reverse=True
        ):
            if tile_rows > (4095 if chip.has_vector_registers else 255):
                continue
            if found and (tile_rows > 0.8 * found[-1].tiling["tile_rows"] or len(found) == 8):
                continue
            by_row = not chip.has_vector_registers and (tile_rows < columns // LANES or columns > 2032)
            program = build(chip, dtype, columns, by_row, bypass_l2)
            try:
                found.append(asc.Launch(program, blocks, rows=rows, tile_rows=tile_rows, eps=eps))
            except asc.BufferOverflowError:
                if tile_rows == 1:
                    raise
        launches += found
    return min(launches, key=asc.Launch.estimate_us)


def main():
    rows, columns, random = 512, 768, np.random.default_rng(0)
    x, weight, bias = (
        random.standard_normal(s).astype(np.float16) for s in ((rows, columns), columns, columns)
    )
    for target in ("ascend950", "ascend910b"):
        launch, y = layer_norm(target, np.float16, rows, columns), np.empty_like(x)
        launch.run(x, weight, bias, y)
        fused = tw.plan(tw.layer_norm, x, weight, bias, target=target)
        np.testing.assert_allclose(y, fused(x, weight, bias), rtol=2e-3, atol=2e-3)
        by_hand_us, fused_us = launch.profile().time_us, fused.profile().time_us
        print(f"{target}: {by_hand_us:.2f} us by hand, {fused_us:.2f} us fused (both modelled)")


if __name__ == "__main__":
    main()
