#!/bin/bash
# Usage: sbatch paper.sbatch --toxic FILE --congress FOLDER --ages FILE --mfq FILE --out DIR
# The RL-MIL paper's study. Each task takes the next entry of its tables that nobody holds.
#SBATCH --job-name=mil-paper
#SBATCH --array=0-25
#SBATCH --gres=gpu:1
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

# Shortly before the time limit the task queues itself again, and goes on from what is finished.
trap 'scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"; wait' USR1
lightning-mil paper "$@" &
wait $!
