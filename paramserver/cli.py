"""The command line."""

import argparse
import contextlib
import json
import os
import re
import sys
import traceback
from collections.abc import Iterable
from typing import Any, NoReturn

from paramserver.core import VERSION, launcher, settings, signals, values
from paramserver.core.errors import Error, InputError, Stopped

_SCORING = ("env", "env_kwargs", "max_episode_steps", "explorers", "isolate_envs", "env_timeout")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Also -1e3.

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _add_settings(parser: argparse.ArgumentParser, names: Iterable[str], grouped: bool) -> None:
    groups: dict[str, Any] = {}
    for name in names:
        field, flag = settings.FIELDS[name], name.replace("_", "-")
        title, about = field.metadata["group"], field.metadata["about"]
        if title not in groups:
            groups[title] = parser.add_argument_group(title) if grouped else parser
        add = groups[title].add_argument
        if name not in settings.PER_ALGORITHM and field.default not in (None, (), False):
            about += f" (default: {field.default})"
        if field.metadata["parse"] is values.boolean:
            add(f"--{flag}", nargs="?", const=True, metavar="BOOL", help=about)
            add(
                f"--no-{flag}", dest=name, action="store_const", const=False, help=argparse.SUPPRESS
            )
        elif field.metadata.get("words"):
            action = "extend" if field.metadata["parse"] is values.keywords else "store"
            add(f"--{flag}", nargs="+", action=action, metavar="X", help=about)
        else:
            add(f"--{flag}", metavar="X", help=about)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="paramserver",
        description="Reinforcement learning over MPI: many explorers, one learner, one replay.",
    )
    parser.add_argument("--version", action="version", version=f"paramserver {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train",
        help="train a policy",
        usage="paramserver train --env ENV [settings]",
        description="Alone, this starts a local cluster. Under mpiexec or srun, rank 0 learns and "
        "the others explore. Flags override --config, which overrides the env's preset. "
        "--no-NAME turns a switch off.",
    )
    train.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    _add_settings(train, settings.FIELDS, grouped=True)

    score = commands.add_parser(
        "eval", help="score a policy", usage="paramserver eval RUN [options]"
    )
    score.add_argument("policy", metavar="RUN", help="a run folder or a policy file")
    score.add_argument("--episodes", default=100, metavar="N", help="how many (default: 100)")
    score.add_argument("--seed", default=0, metavar="N", help="picks the episodes (default: 0)")
    score.add_argument("--best", action="store_true", help="score the run's best policy")
    score.add_argument("--json", action="store_true", help="print one JSON object")
    _add_settings(score, _SCORING, grouped=False)

    doctor = commands.add_parser(
        "doctor",
        help="check MPI, the hosts, the device and the links",
        description="Run it alone, or under the launcher that you train with.",
    )
    doctor.add_argument("--srun-mpi", action="store_true", help="only print the --mpi for srun")

    slurm = commands.add_parser(
        "slurm",
        help="write or submit a SLURM job",
        usage="paramserver slurm [options] (--env ENV --out DIR [settings] | --script FILE ...)",
        description="The job checkpoints before its time limit, requeues itself and resumes.",
    )
    slurm.add_argument(
        "--submit", action="store_true", help="submit the script, and do not print it"
    )
    slurm.add_argument("--nodes", metavar="N")
    slurm.add_argument("--tasks", metavar="N", help="ranks in all")
    slurm.add_argument("--time", metavar="T", help="the limit of each try, as sbatch takes it")
    many: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    slurm.add_argument(
        "--sbatch", metavar="NAME=X", help="other sbatch options, by long name", **many
    )
    slurm.add_argument("--setup", metavar="LINE", help="shell lines to run first", **many)
    slurm.add_argument("--seeds", metavar="N", help="a job array, into OUT/seed-N", **many)
    slurm.add_argument(
        "--script",
        nargs=argparse.REMAINDER,
        help="your Python script and its arguments; put it last",
    )
    slurm.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    _add_settings(slurm, settings.FIELDS, grouped=True)

    convert = commands.add_parser(
        "convert-demos",
        help="convert a demo_file of OpenAI baselines",
        description="The old file holds pickles, which can run code. Convert only what you trust.",
    )
    convert.add_argument("old", metavar="OLD.npz")
    convert.add_argument("new", metavar="NEW.npz")
    convert.add_argument("--env", required=True, help="the goal env, which supplies the rewards")
    return parser


def _parse(argv: list[str]) -> dict[str, Any]:
    # --batch_size is --batch-size.
    ours = argv.index("--script") if "--script" in argv else len(argv)
    mended = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), w) for w in argv[:ours]]
    argv = mended + argv[ours:]
    parsed, extra = _parser().parse_known_args(argv or ["--help"])
    options = vars(parsed)
    for word in extra:
        if word.startswith("--") and parsed.command in ("train", "slurm"):
            raise settings.unknown(word.partition("=")[0], options)
    if extra:
        raise InputError(f"{extra[0]} is not an option. See paramserver {parsed.command} --help.")
    for name, value in options.items():
        if isinstance(value, list) and name in settings.FIELDS:
            words = settings.FIELDS[name].metadata["parse"] is values.keywords and len(value) > 1
            options[name] = value if words else " ".join(value)
    return options


def _run(argv: list[str]) -> None:
    if (launch := launcher.launch()) is not None:
        from paramserver.launch import world

        if launch.rank and "--json" in argv:
            os.dup2(2, 1)
        # Only rank 0 comes back, so there is one message whatever is wrong.
        world.enter()
    options = _parse(argv)
    command = options.pop("command")
    if command == "convert-demos":
        from paramserver.baselines import convert_demos

        print(convert_demos(**options))
        return

    if command == "slurm":
        from paramserver import batch

        print(batch.command(**options))
        return
    if command == "doctor" and options["srun_mpi"]:
        from paramserver.core import mpi

        print(mpi.srun_plugin())
        return

    from paramserver import api, display
    from paramserver.core.score import digest

    if command == "train":
        api.train(**options)
    elif command == "doctor":
        print(api.check())
    elif options.pop("json"):
        with contextlib.redirect_stdout(sys.stderr):
            score = api.evaluate(**options)
        episodes = {"returns": score.returns, "lengths": score.lengths, "seeds": score.seeds}
        print(json.dumps({**digest(score), **episodes}))
    else:
        print(display.score_line(digest(api.evaluate(**options))))


def main() -> NoReturn:
    status = 0
    # Under `python -m`, a user's own learner.py or random.py would come before everything else.
    if sys.path and sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))
    with signals.catching():
        try:
            _run(sys.argv[1:])
        except Error as error:
            status = error.exit_status
            if not isinstance(error, Stopped):
                print(f"error: {error}", file=sys.stderr)
        except SystemExit as done:
            status = int(done.code or 0)
        except Exception:
            status = 1
            traceback.print_exc()
        if launcher.launch() is not None:
            from paramserver.launch import world

            world.exit_now(status)
    sys.exit(status)
