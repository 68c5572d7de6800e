"""The TFLOP/s that NVIDIA states for its cards, without sparsity and with sums in fp32."""

import re

# The first match counts. fp32 is without tensor cores.
_PEAKS = [
    # name, fp32, tf32, half
    (r"B200", 75, 1125, 2250),
    (r"H[12]00 NVL", 60, 418, 835),
    (r"H[18]00 PCIe", 51, 378, 756),
    (r"G?H200|H[18]00", 67, 495, 989),
    (r"A[18]00", 19.5, 156, 312),
    (r"A40", 37.4, 74.8, 150),
    (r"A30", 10.3, 82, 165),
    (r"A10", 31.2, 62.5, 125),
    (r"L40S", 91.6, 183, 362),
    (r"L40", 90.5, 90.5, 181),
    (r"L4", 30.3, 60, 121),
    (r"RTX 4090$", 82.6, 82.6, 165),
    (r"RTX 3090$", 35.6, 35.6, 71),
    (r"V100-SXM\d", 15.7, None, 125),
    (r"V100", 14, None, 112),
    (r"T4", 8.1, None, 65),
]


def peak_tflops(card: str | None, precision: str | None) -> float | None:
    if card is None or "MIG" in card:
        return None
    for pattern, *peaks in _PEAKS:
        if re.search(rf"\b({pattern})\b", card):
            return dict(zip(("fp32", "tf32", "half"), peaks, strict=True)).get(precision or "")
    return None
