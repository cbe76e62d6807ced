#!/bin/bash
# sbatch tools/train.sbatch aha data=datasets.json run_dir=runs/aha
#
# A step of `aha` has eight examples, one for each GPU. For more nodes, raise examples_per_step to match.
# A CPU feeds about 19 frames a second of 720p video, and an H100 takes about 250.
#SBATCH --job-name=jaxstream
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=112
#SBATCH --mem=256G
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Two minutes before the time limit Slurm signals the tasks, which save and exit with 143.
# At a preemption or scancel this script is signalled too, and Slurm decides whether it runs again.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m jaxstream.train "$@" cluster.launcher=slurm
status=$?

if [ "$status" -eq 143 ] && ! $ended_by_slurm; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
