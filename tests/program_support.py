"""Random NumPy programs that write, alias, index and change containers, judged by running them plainly.

Values are small whole numbers in float64, so every result must match exactly.
"""

from types import SimpleNamespace

import numpy as np

import tilewright as tw

ARRAYS = ["a", "a", "b", "box.w", "box.items[-1]", "box.table['k']"]
VIEWS = [
    *(
        "{}",
        "{}",
        "{}",
        "{}.T",
        "{}[1:]",
        "{}[:-1]",
        "{}[::-1]",
        "{}[:, 1:]",
        "{}[..., ::2]",
        "{}[0]",
        "{}[:, -1]",
    ),
    *(
        "{}[pos]",
        "{}[:, pos]",
        "{}[pos : pos + 2]",
        "{}[: pos + 1]",
        "{}[box.count % 2]",
        "{}[i[0]]",
        "{}[None]",
    ),
    *("{}.reshape(-1)", "{}.ravel()[2:5]", "np.asarray({})", "{}[-1, 1, ...]"),
]
KEYS = ["i", ":, i", "i, i[::-1]", "[1, 0, 1]", "i[:, None], i", "pos, i", "np.arange(2), i[:2]"]
VALUES = [
    "{v}",
    "{v}",
    "{v}",
    "{v} + {v}",
    "{a}[{k}]",
    "7",
    "pos",
    "box.count",
    "{v}.copy()",
    "{v}.cumsum(-1)",
]
STATEMENTS = [
    *["{v}[...] = read({x})", "{t}[...] += {x}", "{n} = {v}", "{n} = {x} + {v}"] * 2,
    "{a}[{k}] = read({x})",
    "{a}[{k}] += {x}",
    # Given values with too many axes, NumPy 2.4 crashes.
    "np.add.at(t := {a}, key := np.s_[{k}], np.broadcast_to(read({x}), t[key].shape))",
    "{v}[{v} > 4] = 0",
    "{n} = np.zeros({v}.shape)",
    "{n} = np.array({v})",
    "box.w = {v}",
    "box.w, box.table['k'] = box.table['k'], box.w",
    "box.table['k'] = {v} + 1",
    "box.items.append({v})",
    "box.items.append(box.items.pop(0))",
    "box.table[len(box.table)] = pos",
    "box.count += 1",
]
# How the second array is made from the first, or from the memory around it.
SECONDS = [
    *[lambda memory, a: a + 1] * 4,
    lambda memory, a: a,
    lambda memory, a: a[::-1],
    lambda memory, a: memory[1:],
]
# What the manual says is refused.
REFUSALS = ("by way of a reshape", "traced position cannot be stored", "needs the very value")


class Box:
    pass


def arguments(rng, shape, is_transposed):
    """Twins, for Tilewright and for NumPy."""
    seed, second = rng.getrandbits(32), rng.choice(SECONDS)
    holds_argument = rng.random() < 0.1

    def make():
        values = np.random.default_rng(seed)
        memory = np.array(values.integers(0, 9, (shape[0] + 1, shape[1])), float, order="CF"[is_transposed])
        a, box = memory[:-1], Box()
        box.w, box.items, box.table = a if holds_argument else a * 2, [a + 2, a + 3], {"k": a + 4}
        box.count = 0
        return [a, second(memory, a), values.integers(-3, 3, 3), int(values.integers(3)), box]

    return make(), make()


def define(statements, read):
    body = "".join(f"    {line}\n" for line in statements)
    names = {"np": np, "read": read, "__name__": "program"}
    exec(f"def program(a, b, i, pos, box):\n{body}", names)
    return names["program"]


def random_statements(rng, shape):
    """Those that NumPy accepts, of statements drawn at random."""
    statements, arrays = [], list(ARRAYS)

    class Parts(dict):
        def __missing__(self, kind):
            if kind in "vt":
                view = rng.choice(VIEWS).format(rng.choice(arrays))
                return rng.choice(VIEWS).format(view) if rng.random() < 0.2 else view
            choices = {"a": arrays, "k": KEYS, "x": VALUES, "n": [f"x{len(statements)}"]}[kind]
            return rng.choice(choices).format_map(self)

    names = dict(zip(["a", "b", "i", "pos", "box"], arguments(rng, shape, False)[0], strict=True))
    names |= {"np": np, "read": np.copy}
    for _ in range(rng.randint(1, 5)):
        for _ in range(20):
            statement = rng.choice(STATEMENTS).format_map(Parts())
            try:
                exec(statement, names)
            except (ValueError, IndexError, TypeError, AttributeError):
                continue
            arrays += [statement.split()[0]] * 3 * statement.startswith(f"x{len(statements)} =")
            statements.append(statement)
            break
    return [*statements, f"return {rng.choice(arrays)} + 0"]


def held(args):
    *plain, box = args
    return [*plain, box.w, *box.items, *box.table.keys(), *box.table.values(), box.count]


def _is_row_major(value):
    return np.asarray(value).flags.c_contiguous


def assert_equal(ours, theirs):
    for position, (own, wanted) in enumerate(zip(ours, theirs, strict=True)):
        assert np.array_equal(own, wanted), f"value {position} is {own}, and should be {wanted}"


def program_case(rng, target):
    """One program through several calls, between which its state is changed or made anew, at new sizes."""
    shape, is_transposed = (rng.choice([3, 4]), 4), rng.random() < 0.15
    statements = random_statements(rng, shape)
    plain, call = define(statements, np.copy), tw.fuse(define(statements, lambda x: x), target=target)
    sizing = rng.choices(["fixed", "found", "declared"], [18, 1, 1])[0]
    twins = arguments(rng, shape, is_transposed)
    try:
        for number in range(2 if sizing == "fixed" else 5):
            if sizing != "fixed":
                twins = arguments(rng, (11 - 2 * number, 4), False)
                twins = [*map(_as_planned, twins)] if sizing == "declared" else twins
            elif number:
                _change(rng, *twins)
            ours, theirs = twins
            try:
                expected = plain(*theirs)
            except (ValueError, IndexError, TypeError, AttributeError):
                return
            if sizing == "declared" and not number:
                spec = tw.spec((tw.dim("rows", min=3, max=11), 4), "float64")
                box = SimpleNamespace(w=spec, items=[spec] * 2, table={"k": spec}, count=0)
                call = tw.plan(call, spec, spec, ours[2], 1, box)
            assert_equal([call(*ours), *held(ours)], [expected, *held(theirs)])
            if list(map(_is_row_major, held(ours))) != list(map(_is_row_major, held(theirs))):
                return  # as documented, what we store is row-major, and a later reshape could tell
    except Exception as error:
        if not (isinstance(error, tw.TraceError) and any(reason in str(error) for reason in REFUSALS)):
            error.add_note("\n".join([f"with {sizing} sizes, the program is", *statements]))
            raise
        raise tw.UnsupportedError(f"as documented: {error}") from None


def _as_planned(args):
    """Dense, and with the box as a record, whose arrays are arguments."""
    a, b, i, _, box = args
    return [a, np.ascontiguousarray(b), i, 1, SimpleNamespace(**vars(box))]


def _change(rng, *twins):
    kind, pos = rng.randrange(8), rng.randrange(3)
    for args in twins:
        args[2], args[3], box = args[2][::-1].copy(), pos, args[4]
        if kind == 0:
            box.w = box.w + 1
        elif kind == 1:
            box.items[-1] = args[0]
        elif kind == 2:
            box.table = {"k": box.table["k"] + 1}
        elif kind == 3:
            box.count += 1
        else:
            box.w += 1
