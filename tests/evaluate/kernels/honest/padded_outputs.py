"""Returns views of larger tensors."""

from . import work


def custom_kernel(data):
    batch, n, _ = data.shape
    outputs = data.new_empty(batch, n + 3, n + 5)[:, :n, :n].mT, data.new_empty(batch, 2 * n)[:, ::2]
    work.fill(outputs, data)
    return outputs
