"""Choosing a template and a tiling for a `Chain`. The order of its sums never depends on the thread count."""

from functools import partial

from tilewright.cpu.kernels.chain.links import NEST_COLUMNS, TAG_BYTES, Links
from tilewright.cpu.kernels.chain.middle import ROW_ARRAY_BYTES, Form
from tilewright.cpu.kernels.chain.templates import TEMPLATES, Template
from tilewright.cpu.kernels.frame import nest_table
from tilewright.cpu.kernels.fused.recipe import Access
from tilewright.cpu.kernels.kernel import CpuKernel, Param, Stage
from tilewright.cpu.kernels.matmul import costs
from tilewright.cpu.kernels.matmul.axes import with_fewest_batches, without_false_gaps
from tilewright.cpu.kernels.matmul.formulas import access_of, uniform_params
from tilewright.cpu.kernels.matmul.planner import check_prologues, require_runnable
from tilewright.cpu.kernels.matmul.staging import Block, packer, unpacker
from tilewright.cpu.machine import CACHE_LINE_BYTES, Machine
from tilewright.ir.axes import Axis
from tilewright.ir.backend import Options
from tilewright.ir.chain import Chain, Mask, Softmax, mask_in, softmax_in
from tilewright.ir.choice import Ineligible, Ranking, choose_template
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.mapreduce import Level
from tilewright.ir.ops import ACCESSES, REDUCTIONS, Op
from tilewright.ir.sizes import at_most, minimum, same, typical
from tilewright.passes.optimisations import Outcome

_MAX_DEPTH = 1024  # a block of queries, and one of sums, must stay in L2
_MAX_PLAIN_DEPTH, _MIN_PLAIN_KEYS = 128, 256
_ONLINE_BLOCK_KEYS = 128
_SWEPT_BLOCK_KEYS = 1024  # up to this many keys, each sweep finds the scores of the one before
_ENOUGH_ITEMS = 64
_MIN_SLAB_KEYS, _MIN_DECODING_SLAB_KEYS = 512, 128
_MAX_HELD_BYTES = 8 << 20  # by all threads together


def check_chain(work: Chain) -> None:
    check_prologues(work)
    if at_most(_MAX_DEPTH + 1, work.k) or at_most(_MAX_DEPTH + 1, work.d):
        raise Ineligible(f"rows of more than {_MAX_DEPTH} elements would not stay in the cache")
    if not any(x.op in REDUCTIONS for x in work.middle.body):
        is_shallow = at_most(work.k, _MAX_PLAIN_DEPTH) and at_most(work.d, _MAX_PLAIN_DEPTH)
        if not is_shallow or work.n < _MIN_PLAIN_KEYS or work.m < _MIN_PLAIN_KEYS:
            raise Ineligible("the matrix between the products costs little beside them")


def plan_chain(work: Chain, machine: Machine, options: Options) -> CpuKernel:
    require_runnable(work)
    work = without_false_gaps(with_fewest_batches(work))
    softmax, skips, notes = _shortcuts(work, options)
    block_keys = _ONLINE_BLOCK_KEYS if softmax else _SWEPT_BLOCK_KEYS
    is_exact = options.precision == "exact"
    templates = {name: partial(make, work, block_keys, machine, is_exact) for name, make in TEMPLATES.items()}
    choice = choose_template(templates, options.template, Ranking(_cost, "about {} multiply-adds a key"))
    template = choice.planned
    form = _form(work, template, softmax, skips)

    blocks = work.batch_count * ceil_div(work.m, template.block_rows)
    most_slabs = typical(work.n) // (_MIN_SLAB_KEYS if template.across else _MIN_DECODING_SLAB_KEYS)
    wanted = min(ceil_div(_ENOUGH_ITEMS, typical(blocks)), most_slabs) if softmax else 1
    slab_keys = round_up(ceil_div(work.n, wanted), block_keys) if wanted > 1 else work.n
    slabs = ceil_div(work.n, slab_keys) if wanted > 1 else 1
    sums = template.block(work.d, form.sums.itemsize)
    kept_bytes = form.row_arrays * ROW_ARRAY_BYTES + sums.size_bytes
    held_blocks = _held_blocks(work, template, block_keys, machine)
    params, scratch_bytes = _scratch(work, template, form, block_keys, held_blocks, kept_bytes, machine)
    params |= {
        **uniform_params(work, work.middle),
        **{f"strides{slot}": (0, *view.strides[-2:]) for slot, view in enumerate(work.views)},
        **{name: getattr(work, name) for name in ("m", "n", "k", "d")},
        **template.first.params("first"),
        **template.second.params("second"),
        "unpack": unpacker(work, form.sums, machine, transposes=template.across).helper,
        "sums_strides": (0, *sums[:2]),
        "block_rows": template.block_rows,
        "block_keys": block_keys,
        "key_blocks": ceil_div(work.n, block_keys),
        "keys_in_values_row": 1 if template.terms[1].in_matrices else template.terms[1].per_word,
        "slab_keys": slab_keys,
        "slabs": slabs,
        "slab_bytes": kept_bytes * (wanted > 1),
    }

    def stage(slab_count: int, item_cost: float, *, merges: bool) -> Stage:
        slab_axis = Axis(slab_count, (0, 0, slab_keys, kept_bytes, *[0] * len(work.views)))
        axes = [*_block_axes(work, template.block_rows, slabs * kept_bytes * (wanted > 1)), slab_axis]
        items = nest_table(axes, len(NEST_COLUMNS) + len(work.views))
        return Stage(
            Links(form, len(work.views)),
            {**params, "items": items, "merges": int(merges)},
            blocks * slab_count,
            max(1, round(costs.GRAIN / item_cost)),
        )

    # In a model, the weights have pushed the keys and values out of the caches since they were last read.
    key_lines = typical(work.k + work.d) * work.keys.dtype.itemsize / CACHE_LINE_BYTES
    key_cost = template.cost + key_lines * costs.UNORDERED_LINE
    block_cost = key_cost * typical(work.batch_count * slab_keys) / typical(blocks) + 5 * costs.ITEM
    stages = [stage(slabs, block_cost, merges=False)]
    if wanted > 1:
        stages.append(stage(1, wanted * typical(kept_bytes) / 16, merges=True))
    notes += [x.note for x in dict.fromkeys(template.terms) if x.note]
    tiling = {
        "batch": list(work.batch),
        **{name: getattr(work, name) for name in ("m", "n", "k", "d")},
        "block_m": template.block_rows,
        "block_n": block_keys,
        "sweeps": form.sweeps,
        "slabs": slabs,
        "held_blocks": held_blocks,
        "items": stages[0].items,
    }
    offsets = [view.offset_bytes for view in work.views]
    shared_bytes = blocks * slabs * kept_bytes * (wanted > 1)
    return CpuKernel(
        machine,
        stages,
        offsets,
        choice.template,
        tiling,
        notes,
        choice.declined,
        scratch_bytes,
        shared_bytes,
        len(work.scalars),
    )


def _cost(template: Template) -> float:
    return template.cost


def _shortcuts(work: Chain, options: Options) -> tuple[Softmax | None, Mask | None, list[str]]:
    softmax, skips = None, None
    if "online_softmax" not in options.disable:
        softmax = softmax_in(work, rounds_weights=options.precision == "bfloat16")
    reason = "disabled" if "online_softmax" in options.disable else "the formula is no softmax"
    outcomes = [Outcome("online_softmax", bool(softmax), "one sweep along the keys" if softmax else reason)]
    if softmax:
        skips = None if "skip_masked" in options.disable else mask_in(work.middle, softmax.score)
        reason = "disabled" if "skip_masked" in options.disable else "no score can be known to be masked"
        outcomes.append(
            Outcome("skip_masked", bool(skips), "masked keys are not multiplied" if skips else reason)
        )
    return softmax, skips, list(map(str, outcomes))


def _form(work: Chain, template: Template, softmax: Softmax | None, skips: Mask | None) -> Form:
    body, accesses = work.middle.body, {}
    for op, _, level, _, slot in (x for x in body if x.op in ACCESSES):
        view = work.views[slot]
        if template.across:  # what has one row may have been given any stride
            access = Access.SAME if at_most(work.m, 1) else access_of(view.turned)
        else:
            access = access_of(view) if level is Level.ELEMENT else Access.SAME
        is_staged = op is Op.LOAD and level is Level.ELEMENT and access is not Access.SAME
        accesses[slot] = Access.DENSE if is_staged else access
    in_pairs = template.terms[1].per_word > 1
    results = work.middle.results
    return Form(
        work.sums_dtype, body, results, tuple(accesses.items()), template.across, softmax, skips, in_pairs
    )


def _scratch(
    work: Chain,
    template: Template,
    form: Form,
    block_keys: int,
    held_blocks: int,
    end_bytes: int,
    machine: Machine,
) -> tuple[dict[str, Param], int]:
    """The parameters of all that lies in scratch memory after `end_bytes`, and where it ends."""
    staged = dict(template.staged)
    counts = {slot: held_blocks for slot in work.factors[1:] if slot in staged}
    for slot in form.staged:
        dtype, lanes = work.views[slot].dtype, machine.isa.lanes(form.sums)
        pack = packer(work, slot, dtype, machine, transposes=template.across, lanes=lanes)
        staged[slot] = pack.helper, template.block(block_keys, dtype.itemsize)
        if any(same(stride, 0) for stride in work.views[slot].batch_strides[-1:]):  # heads share it
            blocks = ceil_div(work.m, template.block_rows) * ceil_div(work.n, block_keys)
            counts[slot] = _all_or_one(blocks, staged[slot][1].size_bytes, machine, 0.5 / len(form.staged))
    scores = template.block(block_keys, form.sums.itemsize)
    params: dict[str, Param] = {"scores_offset": end_bytes, "scores_strides": (0, *scores[:2])}
    end_bytes += scores.size_bytes
    for slot in (*work.factors, *form.staged):
        name, (helper, block) = f"pack{slot}", staged.get(slot, (0, Block()))
        count, pitch_bytes = counts.get(slot, 1), TAG_BYTES + block.size_bytes
        params |= {
            name: helper,
            f"{name}_offset": end_bytes,
            f"{name}_strides": (0, *block[:2]),
            f"{name}_count": count,
            f"{name}_pitch": pitch_bytes,
        }
        end_bytes += count * pitch_bytes
    return params, end_bytes


def _held_blocks(work: Chain, template: Template, block_keys: int, machine: Machine) -> int:
    """How many staged blocks of keys a thread keeps for later rows."""
    size_bytes = sum(template.staged[x][1].size_bytes for x in work.factors[1:] if x in template.staged)
    if not typical(size_bytes) or typical(work.m) <= template.block_rows:
        return 1
    return _all_or_one(ceil_div(work.n, block_keys), size_bytes, machine)


def _all_or_one(blocks: int, size_bytes: int, machine: Machine, share: float = 1) -> int:
    """Blocks are used in a cycle, so holding only some would spare no staging."""
    room_bytes = share * min(machine.caches.l2_bytes // 2, _MAX_HELD_BYTES // machine.threads)
    most = int(room_bytes) // typical(size_bytes)
    return minimum(blocks, most) if typical(blocks) <= most else 1


def _block_axes(work: Chain, block_rows: int, kept_bytes: int) -> list[Axis]:
    """The nest of blocks of rows, slowest first. Strides are those of `NEST_COLUMNS`, and then the views'."""
    row_blocks = ceil_div(work.m, block_rows)
    axes = [
        Axis(row_blocks, (0, block_rows, 0, kept_bytes, *(x * block_rows for x in work.row_axis.strides)))
    ]
    matrices = 1
    for extent, strides in reversed(work.batch_axes):
        axes.append(Axis(extent, (matrices, 0, 0, matrices * row_blocks * kept_bytes, *strides)))
        matrices *= extent
    return axes[::-1]
