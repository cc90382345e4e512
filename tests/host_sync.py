"""Detection, on a CPU, of the operations that would make a GPU synchronise with the host."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class HostSyncRecorder(TorchDispatchMode):
    """Records reads of a value, shapes that depend on a value, and copies from the host."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if tags & set(function.tags) or function is torch.ops.aten.lift_fresh.default:
            self.operations.append(function)
        return function(*arguments, **(options or {}))
