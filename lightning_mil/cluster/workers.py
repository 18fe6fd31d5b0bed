"""Running the same work in several processes of one machine."""

import logging
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from lightning_mil.cluster.termination import exiting_at_sigterm
from lightning_mil.console import quieten
from lightning_mil.errors import require_positive

ONE_DEVICE = {"devices": 1, "num_nodes": 1, "strategy": "auto", "enable_progress_bar": False}


def in_parallel(work: Callable[[int], None], jobs: int) -> None:
    """Call ``work(0)`` to ``work(jobs - 1)``, each with its own GPU or its share of the cores."""
    require_positive(jobs=jobs)
    if jobs == 1:
        return work(0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(n) for n in range(torch.cuda.device_count())]
    threads = max(torch.get_num_threads() // jobs, 1)
    level = logging.getLogger("lightning_mil").getEffectiveLevel()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, max_tasks_per_child=1) as pool:
        running = [
            pool.submit(_start, work, job, gpus[job % len(gpus)] if gpus else None, threads, level)
            for job in range(jobs)
        ]
        for job in running:
            job.result()


def _start(work: Any, job: int, gpu: str | None, threads: int, level: int) -> None:
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    torch.set_num_threads(threads)
    quieten(level)
    with exiting_at_sigterm(), threadpool_limits(threads):
        work(job)
