"""The levels of `quantize`, found by trying each."""

import torch

CURVES = {2: 2, 4: 7, 8: 63}


def nearest_levels(values, bits):
    numbers = torch.arange(-(2 ** (bits - 1)), 2 ** (bits - 1), dtype=torch.float32)
    shape, blocks = numbers * (numbers.abs() + CURVES[bits]), []
    for block in values.split(128):
        exact = block[block.abs().argmax()] / shape[0]
        fraction, exponent = torch.frexp(exact)
        levels = shape * torch.ldexp((fraction * 256).trunc() / 256, exponent)
        blocks.append(levels[(block[:, None].double() - levels).abs().argmin(1)])
    return torch.cat(blocks)
