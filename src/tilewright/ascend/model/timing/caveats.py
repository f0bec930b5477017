"""Where a profile goes beyond the published runs against which the model was checked."""

from collections.abc import Iterator, Mapping

from tilewright.ascend.chips import CHIPS, Chip

_NOTABLE_SHARE = 0.15
_SHORTEST_RUN_US = {3510: 7, 2201: 20}
"""By architecture."""
_MOST_STORED_PER_LOADED_BYTE = 2


def caveats(
    chip: Chip, time_us: float, unmeasured_us: Mapping[str, float], traffic: Mapping[str, int]
) -> Iterator[str]:
    if not any(chip.derive(name=name) == fitted for name, fitted in CHIPS.items()):
        yield f"No run was measured on {chip}: its figures are scaled from another chip's."
    if time_us < (shortest_us := _SHORTEST_RUN_US.get(chip.architecture, 0)):
        yield f"No measured run is shorter than {shortest_us} us, and the launch is the least certain part."
    stored, loaded = (
        sum(moved for path, moved in traffic.items() if side in path) for side in ("_to_gm", "gm_to_")
    )
    if stored > _MOST_STORED_PER_LOADED_BYTE * loaded:
        yield "No measured run stores much more than it loads."
    for what, busy_us in unmeasured_us.items():
        if busy_us >= _NOTABLE_SHARE * time_us:
            yield f"No measured run has {what}, on which much of this time rests."
