#!/bin/bash
# sbatch accelerate_configs/slurm.sh RUN_NAME --config configs/124m.yaml
#
# Ten minutes before the time limit, the run saves and the job requeues itself. Allow for one step and one checkpoint.
# --mem=0 grants all of each node's memory, which --exclusive does not.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
name=$1
shift
launch_file=${LAUNCH_FILE:-accelerate_configs/multi_node.yaml}
out_dir=${OUT_DIR:-runs}
pid_file=$out_dir/$name/pid
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# Slurm counts the GPUs however they were asked for. Failing that, the request may read h100:8.
gpus=${SLURM_GPUS_ON_NODE:-${SLURM_GPUS_PER_NODE:?ask for GPUs with --gpus-per-node or --gres}}
gpus=${gpus##*:}

# The warning comes to this shell, on the first node, because it would kill the launchers. It goes straight on to
# the main worker, which tells the others.
warned=
trap 'warned=1; [ -f "$pid_file" ] && kill -USR1 "$(cat "$pid_file")" || scontrol requeue "$SLURM_JOB_ID"' USR1
rm -f "$pid_file"

# shellcheck disable=SC2016  # each node expands its own rank
srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "$launch_file" --main_process_ip "$first_node" --main_process_port "${PORT:-29500}" \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * gpus))" \
    train.py "$@" --run-name "$name" --resume --set "log.out_dir=$out_dir" &
wait $!
status=$?
if [ -n "$warned" ]; then
    wait $!  # the signal ended the first wait early
    status=$?
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
