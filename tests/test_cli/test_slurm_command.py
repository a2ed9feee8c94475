"""The batch scripts that `paramserver slurm` writes."""

import pytest

from paramserver.launch.slurm import batch_script

from helpers.commands import COMMAND, ROOT, run


def test_the_shipped_script_is_the_one_that_the_command_writes():
    written = batch_script({}, [], "paramserver", 'paramserver train --resume "$@"').splitlines()
    shipped = (ROOT / "deploy/train.sbatch").read_text().splitlines()
    assert [line for line in shipped if line in written] == written


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--env", "x"], "needs --out"),
        (["--env", "x", "--out", "a", "--steps", "2.5"], "steps must be"),
        (["--env", "x", "--out", "a", "--sbatch", "comment=a\nrm b"], "on one line"),
        (["--env", "x", "--out", "a", "--algo", "sacc"], "unknown algo sacc"),
        (["--env", "x", "--out", "a", "--render"], "has no screen"),
        (["--env", "x", "--out", "a", "--learners", "2", "--tasks", "2"], "leave no explorer"),
        (["--out", "."], "no env is given"),
        (["--steps", "5", "--script", "a.py"], "Set it in the script"),
    ],
)
def test_a_bad_batch_job_is_refused_before_the_queue(words, message):
    assert message in run([*COMMAND, "slurm", *words], 2).err


@pytest.mark.parametrize(
    ("words", "directive"),
    [
        ("--explorers 16 --learners 2", "ntasks=18"),
        ("--explorers 16 --tasks 4", "ntasks=4"),
        ("--time 2", "signal=USR1@30"),
        ("--time 00:04:20", "signal=USR1@65"),
        ("--time 4:00:00", "signal=USR1@120"),
        ("--time 00:30", "signal=USR1@7"),
    ],
)
def test_a_batch_job_fits_its_ranks_and_its_time(words, directive):
    text = run([*COMMAND, "slurm", "--env", "x", "--out", "a", *words.split()]).out
    assert f"#SBATCH --{directive}" in text.splitlines()
