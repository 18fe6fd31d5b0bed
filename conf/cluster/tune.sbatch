#!/bin/bash
# Usage: sbatch tune.sbatch TUNE-ARGUMENTS --trials N --out DIR
# The tasks share one study, until it has N trials in all.
#SBATCH --job-name=mil-tune
#SBATCH --array=0-7
#SBATCH --gres=gpu:1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec lightning-mil tune "$@"
