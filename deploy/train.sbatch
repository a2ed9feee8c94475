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
# A job that lost a rank starts again from its checkpoint, up to max_relaunches times.
export PARAMSERVER_RELAUNCH_FILE=$PWD/.paramserver-relaunch-$SLURM_JOB_ID
rm -f "$PARAMSERVER_RELAUNCH_FILE"
while true; do
    srun --mpi="$mpi" --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
        paramserver train --resume "$@"
    status=$?
    [ -z "$cancelled" ] && paramserver should-relaunch "$status" || break
done
rm -f "$PARAMSERVER_RELAUNCH_FILE"
if [ "$status" = 75 ] && [ -z "$cancelled" ]; then
    # One job of an array has the array's own id, which would requeue all of them.
    task=${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}$task"
fi
exit "$status"
