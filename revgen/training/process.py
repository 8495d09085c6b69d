"""The state of the caller's process, which a run leaves as it found it."""

import contextlib
import io
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from unittest import mock

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from revgen.training import ranks

LAUNCH = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK")
"""By these, a script's next run finds the processes that Lightning started for its first."""


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Quieten the libraries, and afterwards undo that and whatever they have set for themselves."""
    with contextlib.ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        stack.enter_context(isolate_rng(include_cuda=torch.cuda.is_initialized()))
        stack.enter_context(torch.inference_mode(False))
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        # The Trainer sets the first, and wandb the others.
        for owner, name in (torch.backends.cudnn, "benchmark"), (sys, "exit"), (sys, "excepthook"):
            stack.callback(setattr, owner, name, getattr(owner, name))
        _quieten(stack)
        yield


def _quieten(stack: contextlib.ExitStack) -> None:
    """Hide Lightning's banners, its advice on choices that are deliberate here, and other ranks."""
    stack.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore", PossibleUserWarning)
    warnings.filterwarnings("ignore", "Total length of `list`")  # Nothing is held out.
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
    for name in ("pytorch", "fabric"):
        logger = logging.getLogger(f"lightning.{name}")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
    if not ranks.is_first():
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))

    def print_unless_tensorboard(failure: threading.ExceptHookArgs) -> None:
        """TensorBoard's writer raises its thread's error again, where `loggers` reports it."""
        if not type(failure.thread).__module__.startswith("tensorboard."):
            print_failure(failure)

    print_failure = threading.excepthook
    stack.enter_context(mock.patch.object(threading, "excepthook", print_unless_tensorboard))


def _restore_environment(before: dict[str, str]) -> None:
    several = torch.distributed.is_available() and torch.distributed.is_initialized()
    for name in os.environ.keys() - before.keys() - set(LAUNCH if several else ()):
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())
