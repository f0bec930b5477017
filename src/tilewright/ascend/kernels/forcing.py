"""Setting a forced tiling beside the planner's own, to say why it loses."""

from collections.abc import Iterator

from tilewright.ascend.kernels.kernel import AscendKernel

_NOTABLE_SHARE = 0.5
"""Of the time lost: a unit's extra work is named from this size on."""
_NOTABLE_GROWTH = 1.1
_MIB = 2**20


def comparison(forced: AscendKernel, free: AscendKernel) -> Iterator[str]:
    """Notes for the plan."""
    mine, best = forced.profile(), free.profile()
    differences = [f"template={free.template}"] * (forced.template != free.template)
    differences += [f"{name}={x}" for name, x in free.tiling.items() if forced.tiling.get(name) != x]
    if not differences:
        yield "the forced tiling is the planner's own"
        return
    yield (
        f"the forced tiling is modelled at {mine.time_us:.2f} us, against {best.time_us:.2f} for the "
        f"planner's {', '.join(differences)}"
    )
    if (lost_us := mine.time_us - best.time_us) <= 0:
        return
    causes = []
    if forced.launch.blocks < free.launch.blocks:
        causes.append(f"it uses {forced.launch.blocks} cores, not {free.launch.blocks}")
    if mine.l2.is_too_small and mine.l2.refetched_bytes > 2 * best.l2.refetched_bytes:
        causes.append(f"L2 loses {mine.l2.refetched_bytes / _MIB:,.2f} MiB before it is used again")
    for path, moved in mine.traffic.items():
        if moved > _NOTABLE_GROWTH * (least := best.traffic.get(path, moved)):
            causes.append(f"{path} moves {moved / _MIB:,.2f} MiB, not {least / _MIB:,.2f}")
    busy, least_busy = ({"the launch": p.launch_us, **p.bandwidths, **p.pipes} for p in (mine, best))
    for unit in sorted(busy, key=busy.__getitem__, reverse=True):
        if busy[unit] - least_busy[unit] >= _NOTABLE_SHARE * lost_us:
            causes.append(f"{unit} takes {busy[unit]:.2f} us, not {least_busy[unit]:.2f}")
    yield f"it loses because {'; '.join(causes) or 'its pipes wait longer for one another'}"
