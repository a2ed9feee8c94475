#!/bin/bash
# sbatch -N2 -n8 deploy/train.sbatch --env ENV --out DIR [any other setting of paramserver train]
# Submit it with paramserver on the PATH. Two minutes before its time limit, the job writes a
# checkpoint and requeues itself.
#SBATCH --job-name=paramserver
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# scancel and pre-emption send TERM. Wait for the checkpoint then, and do not requeue.
trap 'cancelled=1' TERM
mpi=$(paramserver doctor --srun-mpi) || exit
srun --mpi="$mpi" --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    paramserver train --resume "$@"
status=$?
if [ "$status" = 75 ] && [ -z "$cancelled" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
