"""PCI addresses and link speeds, as the driver, sysfs and NCCL spell them."""

import re

_BUS_ID = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.([0-7]))?")
_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}


def canonical_bus_id(text: str) -> str | None:
    """The address as sysfs writes it, 0000:3b:00.0, or None if the text is not one."""
    match = _BUS_ID.fullmatch(text.strip().lower())
    if match is None:
        return None
    domain, bus, device, function = (int(part or "0", 16) for part in match.groups())
    return f"{domain:04x}:{bus:02x}:{device:02x}.{function}"


def generation_of(speed: str) -> int | None:
    """The generation of a speed such as "16.0 GT/s PCIe"."""
    match = re.match(r"\s*([0-9]{1,3}(?:\.[0-9])?)\s*GT", speed, re.IGNORECASE)
    return _GENERATIONS.get(float(match[1])) if match else None


def width_of(lanes: str | int | None) -> int | None:
    """A link's width. Virtual machines give 0 or 255 for a link that they hide."""
    text = str(lanes).strip()
    return int(text) if text in ("1", "2", "4", "8", "12", "16", "32") else None
