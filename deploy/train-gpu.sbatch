#!/bin/bash
# sbatch deploy/train-gpu.sbatch --env ENV --out DIR [any other setting of paramserver train]
# A heterogeneous job: the learner on a GPU node, and the explorers on CPU nodes. Edit the sizes,
# and add your site's partitions.
#SBATCH --job-name=paramserver
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --ntasks=1 --cpus-per-task=4
#SBATCH --gpus=1
#SBATCH hetjob
#SBATCH --ntasks=8
#SBATCH --signal=USR1@120
#SBATCH --requeue

# scancel and pre-emption send TERM. Wait for the checkpoint then, and do not requeue.
trap 'cancelled=1' TERM
mpi=$(paramserver doctor --srun-mpi) || exit
train=(paramserver train --resume "$@")
# A job that lost a rank starts again from its checkpoint, up to max_relaunches times.
export PARAMSERVER_RELAUNCH_FILE=$PWD/.paramserver-relaunch-$SLURM_JOB_ID
rm -f "$PARAMSERVER_RELAUNCH_FILE"
while true; do
    srun --mpi="$mpi" --kill-on-bad-exit=1 \
        --het-group=0 --cpus-per-task="${SLURM_CPUS_PER_TASK_HET_GROUP_0:-1}" "${train[@]}" : \
        --het-group=1 --cpus-per-task="${SLURM_CPUS_PER_TASK_HET_GROUP_1:-1}" "${train[@]}"
    status=$?
    [ -z "$cancelled" ] && paramserver should-relaunch "$status" || break
done
rm -f "$PARAMSERVER_RELAUNCH_FILE"
if [ "$status" = 75 ] && [ -z "$cancelled" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
