"""The slow imports of a run, for a fork server to make once."""

import torch._dynamo
import torch.utils.tensorboard  # noqa: F401

import revgen.training.run  # noqa: F401
import tests.training.runs  # noqa: F401
