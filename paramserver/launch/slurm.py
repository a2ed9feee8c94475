"""Writes and submits SLURM jobs that checkpoint before their time limit, requeue and resume."""

import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence

from paramserver.core.errors import InputError, RunError

# The signal reaches the ranks two minutes before the limit. --requeue only allows what the script
# asks for below.
DIRECTIVES = {
    "job-name": "paramserver",
    "signal": "USR1@120",
    "requeue": None,
    "open-mode": "append",
}
_RUN = """\
# scancel and pre-emption send TERM. Wait for the checkpoint then, and do not requeue.
trap 'cancelled=1' TERM
mpi=$({paramserver} doctor --srun-mpi) || exit
# A job that lost a rank starts again from its checkpoint, up to max_relaunches times.
export PARAMSERVER_RELAUNCH_FILE=$PWD/.paramserver-relaunch-$SLURM_JOB_ID
rm -f "$PARAMSERVER_RELAUNCH_FILE"
while true; do
    srun --mpi="$mpi" --kill-on-bad-exit=1 --cpus-per-task="${{SLURM_CPUS_PER_TASK:-1}}" \\
        {command}
    status=$?
    [ -z "$cancelled" ] && {paramserver} should-relaunch "$status" || break
done
rm -f "$PARAMSERVER_RELAUNCH_FILE"
if [ "$status" = 75 ] && [ -z "$cancelled" ]; then
    # One job of an array has the array's own id, which would requeue all of them.
    task=${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
    scontrol requeue "${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}$task"
fi
exit "$status"
"""


def batch_script(
    options: Mapping[str, str | None], setup: Sequence[str], paramserver: str, command: str
) -> str:
    """`setup`, `paramserver` and `command` are shell code. Option values stay text."""
    lines = ["#!/bin/bash", *(_directive(*item) for item in {**DIRECTIVES, **options}.items()), ""]
    return "\n".join([*lines, *setup, _RUN.format(paramserver=paramserver, command=command)])


def _directive(name: str, value: str | None) -> str:
    if not re.fullmatch(r"[a-z][a-z-]+", name) or not (value or "").isprintable():
        raise InputError(
            f"{name!r} with {value!r} is not an sbatch option on one line. Use its long name, as "
            "in --sbatch partition=gpu exclusive."
        )
    if value is None:
        return f"#SBATCH --{name}"
    if not re.fullmatch(r"[\w@%+=:,./-]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value}"


def job(
    options: Mapping[str, str | None],
    setup: Sequence[str],
    arguments: Sequence[str],
    out: str | None,
    seeds: Sequence[int],
) -> str:
    """A script that runs this Python with `arguments`. Each of `seeds` is a job of an array."""
    command = shlex.join([sys.executable, *arguments])
    if out is not None:
        command += f" {shlex.quote(f'--out={out}')}" + ('/seed-"$seed"' if seeds else "")
    if (seconds := _short_limit(options.get("time") or "")) is not None:
        options = {"signal": f"USR1@{seconds // 4}", **options}
    if seeds:
        options = {"array": f"0-{len(seeds) - 1}", **options}
        listed = f"seeds=({' '.join(map(str, seeds))})"
        setup = [*setup, listed, "seed=${seeds[SLURM_ARRAY_TASK_ID]}"]
        command += ' --seed "$seed"'
    return batch_script(options, setup, shlex.join([sys.executable, "-m", "paramserver"]), command)


def _short_limit(time: str) -> int | None:
    """The seconds of a time limit that the usual two minutes' warning would mostly use up."""
    found = re.fullmatch(r"(?:(?:0+-)?0+:(?=\d+:))?(\d+)(?::(\d+))?", time)
    seconds = 60 * int(found[1]) + int(found[2] or 0) if found else 0
    return seconds if 0 < seconds < 8 * 60 else None


def submit(script: str) -> str:
    """Returns what sbatch says."""
    try:
        done = subprocess.run(
            ["sbatch"], input=script, errors="surrogateescape", capture_output=True, check=False
        )
    except FileNotFoundError:
        raise InputError("sbatch is not on the PATH. Submit from a login node.") from None
    if done.returncode:
        raise RunError(f"sbatch refused the job: {done.stderr.strip()}")
    return done.stdout.strip()
