"""Detection of double-precision operations, which Apple's MPS backend does not support."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Float64Recorder(TorchDispatchMode):
    """Records the operations that have a double-precision input or output."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        dtypes = {leaf.dtype for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)}
        if dtypes & {torch.float64, torch.complex128}:
            self.operations.append(operation)
        return result
