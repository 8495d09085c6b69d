"""Lets a run change the global state of the caller's process, and restores it afterwards."""

import contextlib
import io
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from revgen.training import ranks

LAUNCH = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK")
"""These stay set, so that a script's next run reuses the processes that Lightning has started."""


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Quieten the libraries. On exit, undo that and any global setting that they have changed."""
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
    """Hide Lightning's banners and its advice, and all printing by ranks other than the first."""
    stack.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore", PossibleUserWarning)
    warnings.filterwarnings("ignore", "Total length of `list`")  # When nothing is held out.
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
    for name in ("pytorch", "fabric"):
        logger = logging.getLogger(f"lightning.{name}")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
    if not ranks.is_first():
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))

    def print_unless_tensorboard(failure: threading.ExceptHookArgs) -> None:
        """TensorBoard raises its thread's error again in ours, where `Dashboards` reports it."""
        if not type(failure.thread).__module__.startswith("tensorboard."):
            print_failure(failure)

    print_failure, threading.excepthook = threading.excepthook, print_unless_tensorboard
    stack.callback(setattr, threading, "excepthook", print_failure)


def _restore_environment(before: dict[str, str]) -> None:
    several = torch.distributed.is_available() and torch.distributed.is_initialized()
    for name in os.environ.keys() - before.keys() - set(LAUNCH if several else ()):
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())
