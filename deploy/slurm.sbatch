#!/bin/bash
# Train with a task for each GPU. The arguments go to `jaxrl-llm train`. Submit it from a folder
# that the nodes share. See docs/launchers.md.
#SBATCH --job-name=jaxrl-llm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the limit, the tasks get SIGTERM and this script does not.
#SBATCH --signal=TERM@600
set -u

# A requeued job keeps its id, and so resumes.
out=${OUT:-runs/$SLURM_JOB_ID}
export JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR:-$PWD/runs/compiled}

# srun returns its tasks' highest status, so one host's 2 would hide behind the others' 42.
# A task whose failure a restart would not cure therefore writes its status to this file.
export FAILED=$PWD/slurm-$SLURM_JOB_ID.failed
rm -f "$FAILED"
# shellcheck disable=SC2016
task='
trap : TERM  # Slurm signals every process of a task, so this shell need only outlast the run
"$@"
status=$?
case $status in 0 | 42 | 134 | 143 | 255) ;; *) echo $status >"$FAILED" ;; esac
exit $status'

# Whatever the site's defaults, the first task to exit must not end one that is still saving.
srun --kill-on-bad-exit=0 --wait=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c "$task" task jaxrl-llm train --out "$out" "$@"
status=$?

if [[ -s $FAILED ]]; then
    status=$(<"$FAILED")
    rm -f "$FAILED"
elif ((status == 42 || status == 134 || status == 143 || status == 255)); then
    if ((${SLURM_RESTART_COUNT:-0} < ${MAX_RESTARTS:-20})); then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "No restarts are left. Submit again with OUT=$out to resume." >&2
    fi
fi
exit "$status"
