"""Prints the most FLOP/s that one large matrix product reaches on a device within some seconds."""

import math
import sys
import time

import torch


def matrix_rate(device: str, precision: str, seconds: float) -> float:
    """The best and not the mean, as only that repeats on a shared machine."""
    side = 2048 if device == "cpu" else 8192
    matrix = torch.randn(side, side).to(device, torch.bfloat16 if precision == "bf16" else torch.float32)
    least, end = math.inf, time.perf_counter() + seconds
    while (started := time.perf_counter()) < end or least == math.inf:
        (matrix @ matrix)[0, 0].item()  # waits for the device
        least = min(least, time.perf_counter() - started)
    return 2 * side**3 / least


if __name__ == "__main__":
    print(matrix_rate(sys.argv[1], sys.argv[2], float(sys.argv[3])))
