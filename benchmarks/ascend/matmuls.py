"""Every matmul template on both chips, all modelled: python -m benchmarks.ascend.matmuls"""

import tilewright as tw
import tilewright.ascend as asc
from benchmarks.ascend.copies import CHIPS, show
from tilewright.ascend.kernels.matmul.planner import TEMPLATES

WORKLOADS = {
    "outer axis": ((1, 64, 32, 64), (8, 64, 64, 32)),
    "last axis": ((8, 64, 32, 64), (8, 1, 64, 32)),
    "two sides, prime counts": ((13, 1, 32, 64), (1, 17, 64, 32)),
    "two sides, larger primes": ((61, 1, 32, 64), (1, 67, 64, 32)),
    "last axis, prime count": ((16, 1, 64, 64), (16, 251, 64, 64)),
    "grouped-query decoding": ((64, 8, 4, 1, 128), (64, 8, 1, 128, 256)),
    "no broadcast, tiny": ((8192, 16, 16), (8192, 16, 16)),
    "no broadcast": ((512, 128, 64), (512, 64, 128)),
    "too large for L1": ((4096, 4096), (4096, 4096)),
}


def row(chip: asc.Chip, name: str) -> list[str]:
    arrays = [tw.spec(shape, "float16") for shape in WORKLOADS[name]]
    chosen = tw.plan(tw.matmul, *arrays, target=chip).template
    cells, loaded_bytes = [], {}
    for template in TEMPLATES:
        try:
            profile = tw.plan(tw.matmul, *arrays, target=chip, template=template).profile(exact=True)
        except tw.ArgumentError:
            cells.append("")
            continue
        loaded_bytes[template] = profile.traffic["gm_to_l1"]
        cell = f"{profile.time_us:.1f} / {loaded_bytes[template] / 2**20:.1f}"
        cells.append(f"**{cell}**" if template == chosen else cell)
    shapes = "@".join(str(list(shape)).replace(" ", "") for shape in WORKLOADS[name])
    return [f"`{shapes}`, {name}", *cells, f"{loaded_bytes[chosen] / loaded_bytes['broadcast_batch']:.0%}"]


def main() -> None:
    header = " | ".join(
        ["Workload", *(f"`{template}`" for template in TEMPLATES), "Chosen bytes over `broadcast_batch`"]
    )
    for chip in CHIPS:
        show(f"{chip}: modelled µs / MiB from GM to L1", header, (row(chip, name) for name in WORKLOADS))


if __name__ == "__main__":
    main()
