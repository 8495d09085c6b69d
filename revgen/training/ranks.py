"""The rank of this process, inferred from the launcher's environment variables.

Every launcher runs the whole command in each process. Nothing here imports torch, because the rank
is needed before there is a Trainer.
"""

import os


def under_torchrun() -> bool:
    """Whether torchrun started this process. Its ranks then hold, even inside a SLURM job."""
    return "LOCAL_WORLD_SIZE" in os.environ and "WORLD_SIZE" in os.environ


def under_srun() -> bool:
    """Whether this is one of several tasks of srun. As in Lightning, a job's shell is not."""
    interactive = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return not (under_torchrun() or interactive) and _number("SLURM_STEP_NUM_TASKS") > 1


def is_first() -> bool:
    """Whether this is the one process that writes the run's folder and prints."""
    if under_torchrun():
        return _number("RANK") == 0
    if under_srun():
        return _number("SLURM_PROCID") == 0
    return not any(map(_number, ("RANK", "LOCAL_RANK", "NODE_RANK")))


def launched() -> dict[str, int]:
    """The Trainer's `devices` and `num_nodes` under torchrun or srun, and otherwise one of each."""
    if under_torchrun():
        devices = _number("LOCAL_WORLD_SIZE")
        return {"devices": devices, "num_nodes": _number("WORLD_SIZE") // devices}
    if under_srun():
        nodes = _number("SLURM_STEP_NUM_NODES") or 1
        return {"devices": _number("SLURM_STEP_NUM_TASKS") // nodes, "num_nodes": nodes}
    return {"devices": 1, "num_nodes": 1}


def _number(name: str) -> int:
    return int(os.environ.get(name) or 0)
