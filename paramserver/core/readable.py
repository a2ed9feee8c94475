"""Numbers, for a person to read."""


def figure(value: float, sign: str = "") -> str:
    """A sum of money is easier without an exponent."""
    return format(value, sign + (",.0f" if 1e4 <= abs(value) < 1e12 else ".5g"))


def duration(seconds: float) -> str:
    """In the largest unit of which it is at least two."""
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{figure(float(f'{seconds / size:.2g}'))} {unit}"
    return f"{seconds:.0f} s"
