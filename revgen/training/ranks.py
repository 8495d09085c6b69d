"""This process's place among those of one run. Every launcher runs the whole command in each."""

import os

RANKS = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")


def is_first() -> bool:
    """Whether this is the one process that writes the run's folder and prints."""
    return not any(int(os.environ.get(name) or 0) for name in RANKS)


def launched() -> dict[str, int]:
    """The Trainer's `devices` and `num_nodes` under torchrun or srun, and otherwise one of each."""
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env and "WORLD_SIZE" in env:
        devices = int(env["LOCAL_WORLD_SIZE"])
        return {"devices": devices, "num_nodes": int(env["WORLD_SIZE"]) // devices}
    nodes = int(env.get("SLURM_STEP_NUM_NODES", 1))
    return {"devices": int(env.get("SLURM_STEP_NUM_TASKS", nodes)) // nodes, "num_nodes": nodes}
