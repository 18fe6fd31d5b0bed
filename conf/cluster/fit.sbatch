#!/bin/bash
# Usage: sbatch fit.sbatch FIT-ARGUMENTS --out RUN
#SBATCH --job-name=mil-fit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

# Shortly before the time limit the job queues itself again, and goes on from its last epoch.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1
srun --kill-on-bad-exit lightning-mil fit --config cluster/ddp "$@" &
wait $!
