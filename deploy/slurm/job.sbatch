#!/usr/bin/env bash
# Runs a command with a daemon beside it on each node, and reports on both. It needs no rights.
#
#     sbatch job.sbatch python train.py
#
# Submit it from a directory that the nodes share, with gpumond on PATH.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
set -u
: "${1:?Give the command, as in: sbatch job.sbatch python train.py}"

logs=$PWD/runs/$SLURM_JOB_ID
export GPUMOND_LOGDIR=$logs/{host} # for the daemons, and for the timer in the program

# --overlap shares the job's CPUs and GPUs, which a step otherwise has to itself.
on_each_node() {
    srun --overlap --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --mpi=none "$@"
}

# Not --detach: Slurm kills what a step leaves behind.
on_each_node gpumond start --interval 1 &
daemons=$!

# Until all are sampling or all have failed, and for 30 s at most.
for _ in {1..150}; do
    sampling=$(compgen -G "$logs/*/.gpumond/status.json" | wc -l)
    if ((sampling >= SLURM_JOB_NUM_NODES)) || ! kill -0 $daemons 2>/dev/null; then break; fi
    sleep 0.2
done

srun --overlap "$@"
status=$?

# Not a signal to srun, which would kill the daemons before their last samples.
on_each_node gpumond stop
gpumond report "$logs"/*
exit $status
