"""Converting a user's numbers to tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from revgen.errors import RevgenError


def as_floats(name: str, value: Any) -> Tensor:
    """Convert to a finite float32 or float64 tensor. Python numbers and integers become float64.

    `name` is the argument's name, for error messages.
    """
    try:
        x = value if isinstance(value, Tensor) else torch.tensor(np.array(value))
    except (TypeError, ValueError) as error:
        raise RevgenError(f"{name} is not an array of numbers: {error}") from error
    x = x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x.double()
    if not x.isfinite().all():
        raise RevgenError(f"{name} holds values that are not finite.")
    return x
