#!/bin/bash
# Usage: sbatch embed.sbatch DATA-ARGUMENTS
# Each task embeds its share into the one cache. The array must have no gaps.
#SBATCH --job-name=mil-embed
#SBATCH --array=0-7
#SBATCH --gres=gpu:1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec lightning-mil embed --shard "$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))/$SLURM_ARRAY_TASK_COUNT" "$@"
