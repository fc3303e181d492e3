"""What a GPU's name says about its SM count and compute capability."""

import re

# Names without the maker and brand. Those sold with two SM counts, like the RTX 3080, are left out.
_SMS = {
    r"V100S?\b.*|TITAN V|GV100": 80,
    r"T4": 40,
    r"GTX 1660( SUPER)?": 22,
    r"GTX 1660 TI": 24,
    r"RTX 2070": 36,
    r"RTX 2070 SUPER": 40,
    r"RTX 2080": 46,
    r"RTX 2080 SUPER": 48,
    r"RTX 2080 TI": 68,
    r"TITAN RTX|RTX [68]000": 72,
    r"A[18]00\b.*": 108,
    r"A30": 56,
    r"A10": 72,
    r"A10G": 80,
    r"A40|RTX A6000|RTX 3090 TI": 84,
    r"RTX A5000": 64,
    r"RTX A4000|RTX 3070 TI": 48,
    r"RTX 3060": 28,
    r"RTX 3060 TI": 38,
    r"RTX [34]070": 46,
    r"RTX 3080 TI|RTX 4080 SUPER": 80,
    r"RTX 3090": 82,
    r"L4": 58,
    r"L40S?|RTX 6000 ADA GENERATION": 142,
    r"RTX 4060": 24,
    r"RTX 4060 TI": 34,
    r"RTX 4070 SUPER": 56,
    r"RTX 4070 TI": 60,
    r"RTX 4080": 76,
    r"RTX 4090": 128,
    r"H[18]00 PCIE": 114,
    r"H100 (80GB HBM3|SXM.*|NVL)|H800|G?H200\b.*": 132,
    r"H20": 78,
    r"B200": 148,
    r"RTX 5070": 48,
    r"RTX 5070 TI": 70,
    r"RTX 5080": 84,
    r"RTX 5090": 170,
}
_CAPABILITIES = {
    r"V100S?|TITAN V|GV100": (7, 0),
    r"RTX 40[5-9]0|RTX \d+ (SFF )?ADA|L4|L20|L40S?": (8, 9),
    r"T4|GTX 16\d0|RTX 20[678]0|TITAN RTX|RTX [34568]000$": (7, 5),
    r"A[18]00|A30": (8, 0),
    r"A2|A10G?|A16|A40|RTX A\d+|RTX 30[5-9]0": (8, 6),
    r"H[128]00|H20|GH200": (9, 0),
    r"G?B200": (10, 0),
    r"G?B300": (10, 3),
    r"RTX 50[5-9]0|RTX PRO \d+": (12, 0),
    r"GB10": (12, 1),
}


def gpu_model(name: str) -> tuple[int | None, tuple[int, int] | None]:
    """The SM count and the compute capability, each None if the name does not settle it."""
    words = name.upper().replace("-", " ").split()
    model = " ".join(word for word in words if word not in ("NVIDIA", "TESLA", "GEFORCE", "QUADRO"))
    sm_count = next((sms for pattern, sms in _SMS.items() if re.fullmatch(pattern, model)), None)
    capability = next(
        (cc for pattern, cc in _CAPABILITIES.items() if re.match(rf"({pattern})\b", model)), None
    )
    # A MIG slice or a virtual GPU carries its parent's name and only some of its SMs.
    return None if re.search(r"\bMIG\b|\d[CQ]$", model) else sm_count, capability
