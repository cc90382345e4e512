import numpy as np
import torch


def convert_to_batch(array):
    """Return a NumPy array as a tensor with one sample and one channel."""
    return torch.from_numpy(np.ascontiguousarray(array))[None, None]
