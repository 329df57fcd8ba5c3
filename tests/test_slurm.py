"""accelerate_configs/slurm.sh. Slurm itself is absent: one-line scripts stand in for srun and scontrol."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, SHORT, SMALL, column, free_port, wait_for, warm_python


def cluster(srun):
    """The environment of a job on one node. Each requeue adds a line to the file `requeue`."""
    here = Path.cwd()
    for name, line in {
        "srun": srun,
        "scontrol": f'[ $1 = show ] && echo 127.0.0.1 || echo >> "{here}/$1"',
        "accelerate": f'shift; exec {warm_python()} -m accelerate.commands.launch "$@"',
    }.items():
        Path(name).write_text(f"#!/bin/sh\n{line}\n")
        Path(name).chmod(0o755)
    env = {"PATH": f"{here}:{os.environ['PATH']}", "PORT": str(free_port()), "OUT_DIR": str(here / "runs")}
    env |= {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a", "SLURM_NODEID": "0", "SLURM_NNODES": "1"}
    return os.environ | env | {"SLURM_GPUS_PER_NODE": "h100:2"}


def test_a_job_that_saves_nothing_new_is_not_requeued_for_ever():
    env = cluster('[ -z "$SAVES" ] || mkdir -p "$OUT_DIR/a/checkpoint-$SAVES"; sleep 0.1; kill -USR1 $PPID')
    saves = ["", "", "0000010", "", "0000010", ""]
    command = ["bash", ROOT / "accelerate_configs/slurm.sh", "a"]
    jobs = [subprocess.run(command, env=env | {"SAVES": step}, capture_output=True, text=True) for step in saves]
    assert [job.returncode for job in jobs] == [0, 0, 0, 0, 0, 1] and "in 3 jobs" in jobs[-1].stderr
    assert Path("requeue").read_text() == "\n" * 5


@pytest.mark.full
def test_it_saves_on_its_warning_requeues_and_resumes():
    env = cluster('shift; exec "$@"')
    command = ["bash", "accelerate_configs/slurm.sh", "a", "--set", *SMALL, *SHORT, "train.max_steps=150"]
    job = subprocess.Popen(command, cwd=ROOT, env=env)
    wait_for(lambda: column("runs/a", "step"), job)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(100) == 0 and Path("requeue").exists() and len(column("runs/a", "step")) < 150
    env["SLURM_GPUS_ON_NODE"] = env.pop("SLURM_GPUS_PER_NODE")[-1]  # as under --gres
    again = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True)
    assert "resuming from" in again.stdout and column("runs/a", "step") == list(range(1, 151))
