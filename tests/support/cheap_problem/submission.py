import torch

ROWS_AT_ONCE = 1  # tune: 1, 2, 4, 8


def custom_kernel(data):
    return torch.cat([rows.cumsum(dim=1) for rows in data.split(ROWS_AT_ONCE)])
