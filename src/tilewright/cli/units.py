"""Quantities as people read them."""


def duration(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3), ("µs", 1), ("ns", 1e-3)):
        if microseconds >= 0.9995 * scale:
            return f"{_three_digits(microseconds / scale)} {unit}"
    return "<1 ns" if microseconds else "0 ns"


def share(part: float, whole: float) -> str:
    return "<1%" if 0 < part < 0.005 * whole else f"{part / whole if whole else 0:.0%}"


def rate(count_bytes: float, microseconds: float) -> str:
    mb_per_s = count_bytes / microseconds
    return f"{_three_digits(mb_per_s / 1e3)} GB/s" if mb_per_s >= 999 else f"{_three_digits(mb_per_s)} MB/s"


def size(count_bytes: float) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count_bytes >= scale:
            return f"{_three_digits(count_bytes / scale)} {unit}"
    return f"{count_bytes:.0f} B"


def _three_digits(amount: float) -> str:
    return "<0.01" if amount < 0.01 else f"{amount:.3g}" if amount < 999 else f"{amount:.0f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
