"""How this process was started, and what follows from that for a Trainer's devices and ranks."""

import os
from typing import Any

import torch
from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from lightning_mil.errors import InputError

FIRST_PORT, N_PORTS = 15_000, 15_000  # below those that Linux hands out
PORTS_OF_A_JOB = 16


class SrunStep(ClusterEnvironment):
    """The tasks of an ``srun`` step, as ranks.

    Lightning's ``SLURMEnvironment`` needs ``--ntasks-per-node``, and every task to see all GPUs of
    its node. Here each task counts as a node with one device, so any layout of tasks will do.
    """

    @staticmethod
    def detect() -> bool:
        """A batch script has SLURM_NTASKS too, but is one process. So is ``srun --pty bash``."""
        is_shell = "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, range(3)))
        return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not is_shell

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        first_node = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
        return os.environ.get("MASTER_ADDR", first_node)

    @property
    def main_port(self) -> int:
        """Steps that share a node differ in their job or in their number."""
        step = int(os.environ["SLURM_JOB_ID"]) * PORTS_OF_A_JOB + int(os.environ["SLURM_STEP_ID"])
        return int(os.environ.get("MASTER_PORT", FIRST_PORT + step % N_PORTS))

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    def global_rank(self) -> int:
        return int(os.environ["SLURM_PROCID"])

    def node_rank(self) -> int:
        return self.global_rank()

    def local_rank(self) -> int:
        return 0

    def set_world_size(self, size: int) -> None:
        """SLURM has set it."""

    def set_global_rank(self, rank: int) -> None:
        """SLURM has set it."""


def launched_ranks() -> tuple[int, int]:
    """This process's rank and their number, if torchrun or srun has started several."""
    for launcher in (TorchElasticEnvironment, SrunStep):
        if launcher.detect():
            return launcher().global_rank(), launcher().world_size()
    return 0, 1


def launch_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The Trainer's settings that the launch decides. ``plugins`` is to be added to the user's."""
    devices, n_nodes = _listed(settings.get("devices", "auto")), settings.get("num_nodes", 1)
    works_alone = devices is not None and len(devices) == n_nodes == 1
    if TorchElasticEnvironment.detect():  # it may run under srun
        return _alone(settings, TorchElasticEnvironment().local_rank()) if works_alone else {}
    if SrunStep.detect():
        local_rank = int(os.environ["SLURM_LOCALID"])
        if works_alone:
            return _alone(settings, local_rank)
        n_tasks = (step := SrunStep()).world_size()
        if devices is not None:
            _require_a_task_each(len(devices), n_nodes, n_tasks)
        device = _device_for(settings, local_rank)
        return {"devices": device, "num_nodes": n_tasks, "plugins": [step]}
    if "SLURM_JOB_ID" not in os.environ and "SLURM_NTASKS" not in os.environ:
        return {}
    if n_nodes > 1 and "NODE_RANK" not in os.environ:
        raise InputError(
            f"num_nodes is {n_nodes}, but nothing starts the other nodes' processes. "
            "Run the command with srun, with one task for each device."
        )
    return {"plugins": [LightningEnvironment()]}  # which starts this node's other ranks itself


def _alone(settings: dict[str, Any], local_rank: int) -> dict[str, Any]:
    """One of several processes that do not train together, such as the workers of a search."""
    environment = LightningEnvironment()
    environment.set_global_rank(0)  # or its loggers would write nothing
    return {"devices": _device_for(settings, local_rank), "plugins": [environment]}


def _require_a_task_each(n_devices: int, n_nodes: int, n_tasks: int) -> None:
    nodes_of_step = int(os.environ["SLURM_STEP_NUM_NODES"])
    if n_tasks not in (n_devices * n_nodes, n_devices * (nodes_of_step if n_nodes == 1 else 0)):
        raise InputError(
            f"srun started {n_tasks} tasks, but devices is {n_devices} and num_nodes {n_nodes}. "
            "Start one task for each device, or leave those two options out."
        )


def _device_for(settings: dict[str, Any], local_rank: int) -> int | list[int]:
    """The GPU of one of a node's processes. With --gpus-per-task, it sees only that one."""
    n_gpus = torch.cuda.device_count()
    if settings.get("accelerator", "auto") not in ("auto", "gpu", "cuda") or not n_gpus:
        return 1
    given = settings.get("devices", "auto")
    is_list = isinstance(given, list | tuple) or "," in str(given)
    gpus = (is_list and _listed(given)) or range(n_gpus)
    return [gpus[local_rank % len(gpus)]]


def _listed(devices: Any) -> list[int] | None:
    """The devices that Lightning's option names, or None for all."""
    if isinstance(devices, list | tuple):
        return list(devices)
    if "," in str(devices):
        return [int(number) for number in devices.split(",") if number.strip()]
    return list(range(int(devices))) if str(devices).isdigit() else None
