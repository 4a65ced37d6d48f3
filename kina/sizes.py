"""Arithmetic on the sizes of tiles, blocks and grids."""

CACHE_LINE_BYTES = 64


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def previous_power_of_two(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def ceil_div(length: int, size: int) -> int:
    return -(-length // size)


def clamp(number: int, least: int, most: int) -> int:
    """`most` prevails."""
    return min(max(number, least), most)
