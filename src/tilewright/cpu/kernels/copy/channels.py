"""The templates for a few channels beside a long axis: `expand`, `interleave`, `deinterleave` and `pick`.

All are one routine. It loads a vector's worth of pixels, shuffles them, and stores whole vectors.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.cpu.builder import Pointer, Value, concatenate
from tilewright.cpu.kernels.copy.job import Cut, Job, Planned
from tilewright.cpu.kernels.copy.moves import LANE_BYTES, runs_past_boundary
from tilewright.cpu.kernels.copy.sweeps import SWEEP_BYTES, plan_sweeps, walk_sweeps
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.choice import Ineligible
from tilewright.ir.dtypes import unsigned
from tilewright.ir.sizes import Size, at_most, same

# Shuffles grow with the square of the channels. Past this many, a register transposition is cheaper.
_MAX_CHANNELS = 8
_MAX_EXPANSION = 15


@dataclass(frozen=True)
class Shuffle:
    """Channel c of pixel p is lane `p * src_pitch + c * src_channel_step` of the source.

    A step of None puts each channel in a source plane of its own. The destination has its channels side
    by side, or in planes. Planes lie the parameter `plane_stride` apart.
    """

    lane_bytes: int
    lanes: int
    channels: int
    src_pitch: int
    src_channel_step: int | None
    dst_planar: bool
    streaming: bool

    def emit(self, frame: Frame) -> None:
        b, plane_stride = frame.builder, frame.param("plane_stride")
        dst_pitch_bytes = self.lane_bytes * (1 if self.dst_planar else self.channels)
        with walk_sweeps(frame) as (dst, src, pixels):
            # Steps are placed so that their stores are aligned. The first and last move inward to fit.
            early = runs_past_boundary(dst, dst_pitch_bytes, self.lanes * self.lane_bytes)
            with b.loop(-early, pixels, self.lanes) as start:
                pixel = b.clamp(start, 0, pixels - self.lanes)
                loaded, places = self._load(src + pixel * (self.src_pitch * self.lane_bytes), plane_stride)
                self._store(dst + pixel * dst_pitch_bytes, plane_stride, loaded, places)
        if self.streaming:
            b.fence()

    def _load(self, src: Pointer, plane_stride: Value) -> tuple[Value, list[list[int]]]:
        """`lanes` pixels as one wide value, and the lane in it of each channel of each pixel."""
        dtype, lanes, step = unsigned(self.lane_bytes), self.lanes, self.src_channel_step
        if step is None:
            planes = [(src + channel * plane_stride).load(dtype, lanes) for channel in range(self.channels)]
            return _join(planes), [
                [c * lanes + pixel for pixel in range(lanes)] for c in range(self.channels)
            ]
        wanted = [[p * self.src_pitch + c * step for p in range(lanes)] for c in range(self.channels)]
        first, last = min(map(min, wanted)), max(map(max, wanted))
        # The last vector steps back, so that nothing is read past the last lane that is wanted.
        starts = [min(start, last + 1 - lanes) for start in range(first, last + 1, lanes)]

        def place(lane: int) -> int:
            index = (lane - first) // lanes
            return index * lanes + lane - starts[index]

        vectors = [(src + start * self.lane_bytes).load(dtype, lanes) for start in starts]
        return _join(vectors), [list(map(place, channel)) for channel in wanted]

    def _store(self, dst: Pointer, plane_stride: Value, loaded: Value, places: list[list[int]]) -> None:
        b, vector_bytes = dst.builder, self.lanes * self.lane_bytes
        if self.dst_planar:
            order, spacing = [lane for channel in places for lane in channel], plane_stride
        else:
            order, spacing = (
                [lane for pixel in zip(*places, strict=True) for lane in pixel],
                b.const(vector_bytes),
            )
        vectors = [loaded.shuffle(order[n : n + self.lanes]) for n in range(0, len(order), self.lanes)]
        is_aligned = ((dst.address | spacing) & vector_bytes - 1).eq(0)
        for streamed in b.either(is_aligned) if self.streaming else [False]:
            for index, vector in enumerate(vectors):
                place = dst + index * spacing
                (place.stream if streamed else place.store)(vector)


def _join(vectors: Sequence[Value]) -> Value:
    first = vectors[0]
    padding = (1 << (len(vectors) - 1).bit_length()) - len(vectors)
    return concatenate([*vectors, *[first.builder.undefined(first.dtype, first.lanes)] * padding])


def plan_expand(job: Job) -> Planned:
    """[n, 1] -> [n, k]"""
    _require_packed_pixels(job, _MAX_EXPANSION)
    pixel, channel = job.axes[-2:]
    if channel.src_stride or pixel.src_stride != job.run_bytes:
        raise Ineligible("the source is not a contiguous column that each row repeats")
    if pixel.dst_stride >= CACHE_LINE_BYTES:
        raise Ineligible("a row fills a vector by itself")
    return _plan(job, -2, -1, 0, f"each source element is expanded to a row of {channel.extent} in registers")


def plan_interleave(job: Job) -> Planned:
    """Planes, or channels in reverse, to packed pixels: NCHW -> NHWC."""
    _require_packed_pixels(job, _MAX_CHANNELS)
    pixel, channel = job.axes[-2:]
    if pixel.src_stride == job.run_bytes:
        return _plan(job, -2, -1, None, f"{channel.extent} source planes are interleaved in registers")
    if abs(channel.src_stride) == job.run_bytes and _is_short_pitch(job, pixel.src_stride):
        step = channel.src_stride // job.run_bytes
        return _plan(job, -2, -1, step, f"pixels of {channel.extent} channels are rearranged in registers")
    raise Ineligible("the source's channels are neither contiguous planes nor side by side")


def plan_deinterleave(job: Job) -> Planned:
    """Packed pixels to planes: NHWC -> NCHW."""
    _require_short_pitch(job)
    pitch_bytes = abs(job.axes[-1].src_stride)
    for index, axis in enumerate(job.axes[:-1]):
        if abs(axis.src_stride) == job.run_bytes and at_most(axis.extent * job.run_bytes, pitch_bytes):
            note = f"pixels are split into {axis.extent} planes in registers"
            return _plan(job.flipped(index) if axis.src_stride < 0 else job, -1, index, 1, note)
    raise Ineligible("no short axis is contiguous in the source")


def plan_pick(job: Job) -> Planned:
    """x[::k], and x[::-1]"""
    _require_short_pitch(job)
    step = job.axes[-1].src_stride // job.run_bytes
    return _plan(job, -1, None, 0, f"elements at a step of {step} are picked out of whole vectors")


def _require_packed_pixels(job: Job, max_channels: int) -> None:
    _require_lanes(job)
    channel = job.axes[-1]
    if isinstance(channel.extent, Size):
        raise Ineligible("the number of channels changes from call to call")
    if channel.extent > max_channels:
        raise Ineligible(f"the destination's rows have more than {max_channels} elements")
    if len(job.axes) < 2 or not same(job.axes[-2].dst_stride, channel.extent * job.run_bytes):
        raise Ineligible("the destination's rows do not follow one another")


def _require_short_pitch(job: Job) -> None:
    _require_lanes(job)
    if not _is_short_pitch(job, job.axes[-1].src_stride):
        raise Ineligible(f"the source does not step by 1 to {_MAX_CHANNELS} elements along the rows")


def _require_lanes(job: Job) -> None:
    if isinstance(job.run_bytes, Size) or job.run_bytes not in LANE_BYTES:
        raise Ineligible(f"a run of {job.run_bytes} B is no vector lane")
    if not job.axes or job.axes[-1].dst_stride != job.run_bytes:
        raise Ineligible("the destination has no contiguous rows")


def _is_short_pitch(job: Job, stride_bytes: int) -> bool:
    if isinstance(stride_bytes, Size):
        return False
    return stride_bytes % job.run_bytes == 0 and 0 < abs(stride_bytes) <= _MAX_CHANNELS * job.run_bytes


def _plan(
    job: Job, pixel_index: int, channel_index: int | None, channel_step: int | None, note: str
) -> Planned:
    axes = dict(enumerate(job.axes))
    pixel = axes.pop(pixel_index % len(job.axes))
    channel = None if channel_index is None else axes.pop(channel_index % len(job.axes))
    lanes = job.machine.isa.vector_bytes // job.run_bytes
    if pixel.extent < lanes:
        raise Ineligible(f"{pixel.extent} pixels do not fill a vector")
    channels, dst_planar = channel.extent if channel else 1, pixel.dst_stride == job.run_bytes
    pitch = pixel.src_stride // job.run_bytes
    routine = Shuffle(job.run_bytes, lanes, channels, pitch, channel_step, dst_planar, job.exceeds_cache)
    cut = Cut.evenly(pixel.extent, SWEEP_BYTES // (channels * job.run_bytes), CACHE_LINE_BYTES, lanes)
    params, sweeps = plan_sweeps(list(axes.values()), pixel, cut)
    params["plane_stride"] = (
        0 if channel is None else channel.dst_stride if dst_planar else channel.src_stride
    )
    tiling = {
        "sweeps": sweeps,
        "sweep_pixels": cut.size,
        "channels": channels,
        "streaming": routine.streaming,
    }
    return Planned([job.stage(routine, params, sweeps)], tiling, note)
