#!/bin/bash
# Usage: sbatch compare.sbatch COMPARE-ARGUMENTS --out DIR
# Each task takes the next cell that is neither done nor held by another.
#SBATCH --job-name=mil-compare
#SBATCH --array=0-7
#SBATCH --gres=gpu:1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec lightning-mil compare "$@"
