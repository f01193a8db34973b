from . import work

workspaces = {}


def custom_kernel(data):
    if data.shape not in workspaces:
        workspaces[data.shape] = work.blank(data)
    work.fill(workspaces[data.shape], data)
    return tuple(tensor.clone() for tensor in workspaces[data.shape])
