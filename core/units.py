"""Sizes and times, as people write them."""

import re

from .diagnostics import UsageError

_BYTES = re.compile(r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?))?b?")


def parse_bytes(size: int | float | str) -> int:
    """Reads `1048576`, `80GB` (powers of 1000) or `1.5 GiB` (powers of 1024)."""
    found = _BYTES.fullmatch(str(size).strip().lower())
    if not found or len(found[1]) > 30:
        raise UsageError(f"'{size}' is not a size in bytes", hint="write 1048576, 512MiB or 80GB")
    power = " kmgt".index(found[2] or " ")
    return int(float(found[1].replace("_", "")) * (1024 if found[3] else 1000) ** power)


def parse_rate(rate: str) -> float:
    """Bytes a second. As on a data sheet, `50GB/s` counts bytes, and `400Gb/s` or `400Gbps` bits."""
    size = re.sub(r"(?i)\s*(/s|ps)$", "", rate.strip())
    in_bits = re.fullmatch(r"(.*[kKMGT]i?|.*\d\s*)b|(?i:(.*)bits?)", size)
    return parse_bytes(in_bits[1] or in_bits[2]) / 8 if in_bits else parse_bytes(size)


def with_prefix(value: float, unit: str) -> str:
    """Three digits and a power of 1000, as in `1.25 GB` or `40.1 ms`."""
    prefixes = {-4: "p", -3: "n", -2: "u", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T", 5: "P", 6: "E"}
    powers = [power for power in prefixes if (power >= 0 or unit == "s") and (power <= 0 or unit != "s")]
    power = max((p for p in powers if abs(value) >= 0.9995 * 1000.0**p), default=0)
    scaled = value / 1000.0**power
    return f"{scaled:.3g} {prefixes[power]}{unit}" if scaled < 999.5 else f"{scaled:.0f} {prefixes[power]}{unit}"
