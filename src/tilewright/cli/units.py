"""Quantities as people read them."""


def duration(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= 0.9995 * scale:
            return f"{_three_digits(microseconds / scale)} {unit}"
    return f"{_three_digits(microseconds)} µs"


def size(count_bytes: float) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count_bytes >= scale:
            return f"{_three_digits(count_bytes / scale)} {unit}"
    return f"{count_bytes:.0f} B"


def _three_digits(amount: float) -> str:
    return f"{amount:.3g}" if amount < 999 else f"{amount:.0f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
