"""The commands and their flags. This imports little, so that `--help` is quick."""

import functools
import re
from argparse import REMAINDER, SUPPRESS, ArgumentParser
from collections.abc import Iterable
from typing import Any, NoReturn

from paramserver.core import VERSION
from paramserver.core.config import parsers, settings
from paramserver.core.config.declarations import FIELDS, KEYWORDS, having
from paramserver.core.config.traits import Trait
from paramserver.core.errors import InputError

_OPPONENT = "for the other side of a game: a run, a policy file, a rule or random"
_PARALLEL = "trainings at a time, which share the ranks evenly (default: as many as fit)"
_RULE = "a hand-written rule as module:function, or random"
_OWN_ENV = "A run folder knows its env. For anything else, give --env."
_MANY: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Also -1e3.

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _add_settings(parser: ArgumentParser, names: Iterable[str], grouped: bool) -> None:
    groups: dict[str, Any] = {}
    for name in names:
        field, flag = FIELDS[name], name.replace("_", "-")
        if field.group not in groups:
            groups[field.group] = parser.add_argument_group(field.group) if grouped else parser
        add, about = groups[field.group].add_argument, field.about
        if field.default and not field.traits & Trait.PER_ALGORITHM:
            about += f" (default: {field.default})"
        if field.parse is parsers.boolean:
            add(f"--{flag}", nargs="?", const=True, metavar="BOOL", help=about)
            add(f"--no-{flag}", dest=name, action="store_const", const=False, help=SUPPRESS)
        elif field.parse in parsers.OF_WORDS:
            action = "extend" if name in KEYWORDS or field.parse is parsers.paths else "store"
            add(f"--{flag}", nargs="+", action=action, metavar="X", help=about)
        else:
            add(f"--{flag}", metavar="X", help=about)


def _parser() -> ArgumentParser:
    about = (
        "Reinforcement learning over MPI. Explorer processes step the envs, and a learner trains "
        "the policy on their experience."
    )
    parser = _Parser(prog="paramserver", description=about)
    parser.add_argument("--version", action="version", version=f"paramserver {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in (_train, _check, _tune, _eval, _compare, _play, _plot, _export):
        add(commands)
    for add in (_slurm, _relaunch, _doctor, _convert_demos):
        add(commands)
    return parser


def _train(commands: Any) -> None:
    train = commands.add_parser(
        "train",
        help="train a policy",
        usage="paramserver train --env ENV [settings]",
        description=(
            "Without a launcher, this starts a learner and its explorers (env workers) on this "
            "machine. Under mpiexec or srun, rank 0 learns and the other ranks explore. Flags "
            "override --config, which overrides the env's preset. --no-NAME turns a switch off. "
            "Many defaults follow from the env, the algorithm and the effort: the run's "
            "config.toml lists the values that it got."
        ),
    )
    train.add_argument("--seeds", metavar="N", help="one run per seed, in OUT/seed-N", **_MANY)
    train.add_argument("--parallel", metavar="N", help=_PARALLEL)
    _add_training(train)


def _check(commands: Any) -> None:
    check = commands.add_parser(
        "check",
        help="play a few steps of an env, without training",
        usage="paramserver check --env ENV [settings]",
        description=(
            "It plays random actions for a few seconds, or for a few steps of a slow env. It then "
            "shows how the env was understood, the time of a step, and what is wrong. It takes "
            "the settings of train, and writes nothing."
        ),
    )
    _add_training(check)


def _tune(commands: Any) -> None:
    tune = commands.add_parser(
        "tune",
        help="search for good settings",
        usage="paramserver tune --env ENV --out DIR [options] [settings]",
        description=(
            "A hyperparameter search. The first trial uses the settings as given, and the others "
            "sample the search space. The best settings go to OUT/best.toml, for train --config. "
            "Run the same command again to continue a search."
        ),
    )
    _add_search(tune, "the number of trials (default: 30)")
    _add_training(tune)


def _add_training(parser: ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    _add_settings(parser, FIELDS, grouped=True)


def _add_search(parser: ArgumentParser, trials: str) -> None:
    add = functools.partial(parser.add_argument, metavar="N", default=SUPPRESS)
    add("--trials", help=trials)
    add("--space", metavar="FILE", help="a TOML file of ranges (default: the algorithm's)")
    add("--parallel", help=_PARALLEL)
    add("--finalists", help="how many of the best trials are trained again (default: 3)")
    add("--final-seeds", help="new seeds for each finalist (default: 3)")


def _add_policy(parser: ArgumentParser, about: str) -> None:
    parser.add_argument("policy", metavar="RUN", help=about)
    _add_choice_of_policy(parser)


def _add_choice_of_policy(parser: ArgumentParser) -> None:
    parser.add_argument("--best", action="store_true", help="take the policy that scored highest")
    parser.add_argument(
        "--last", action="store_true", help="take the last policy, even if an earlier one is better"
    )


def _eval(commands: Any) -> None:
    score = commands.add_parser(
        "eval",
        help="evaluate a policy, a folder of seeds or a hand-written rule",
        usage="paramserver eval RUN [options]",
        description=f"It plays new episodes, and prints their mean return. {_OWN_ENV}",
    )
    _add_policy(score, f"a run folder, a folder of seeds, a policy file, {_RULE}")
    _add_scoring(score)


def _compare(commands: Any) -> None:
    about = (
        "All are evaluated on the same new episodes. A rule is a hand-written policy, named as "
        "module:function."
    )
    compare = commands.add_parser("compare", help="compare runs and rules", description=about)
    compare.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run, a folder of seeds or a rule"
    )
    compare.add_argument(
        "--baseline",
        metavar="RUN",
        help="what to compare against: a RUN, or random (default: the first RUN)",
    )
    _add_choice_of_policy(compare)
    _add_scoring(compare)


def _add_scoring(score: ArgumentParser) -> None:
    score.add_argument("--episodes", default=100, metavar="N", help="how many (default: 100)")
    score.add_argument("--seed", default=0, metavar="N", help="seeds the episodes (default: 0)")
    score.add_argument("--json", action="store_true", help="print the result as JSON")
    score.add_argument("--opponent", metavar="RUN", help=_OPPONENT)
    _add_settings(score, (*having(Trait.PLAYED), "explorers", "unset"), grouped=False)


def _play(commands: Any) -> None:
    play = commands.add_parser(
        "play",
        help="watch a policy in a window, or write a video",
        usage="paramserver play RUN [options]",
        description=f"The env must be able to draw itself. {_OWN_ENV}",
    )
    _add_policy(play, f"a run folder, a policy file, {_RULE}")
    play.add_argument("--video", metavar="FILE", help="an .mp4 or a .gif; this needs no screen")
    play.add_argument("--episodes", metavar="N", help="how many (default: 5, or 1 for a video)")
    play.add_argument("--seed", default=0, metavar="N", help="seeds the episodes, as for eval")
    play.add_argument("--opponent", metavar="RUN", help=_OPPONENT)
    _add_settings(play, ("env", "env_kwargs", "max_episode_steps", "unset"), grouped=False)


def _plot(commands: Any) -> None:
    about = "Runs that differ only in their seed are drawn as their mean and their range."
    plot = commands.add_parser("plot", help="draw learning curves", description=about)
    plot.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder of them")
    plot.add_argument("--x", default="steps", help="steps (the default) or seconds")
    plot.add_argument("--y", default="return", help="return (the default), success or a log field")
    plot.add_argument(
        "--evaluations", action="store_true", help="plot evaluations, not training episodes"
    )
    plot.add_argument(
        "--baseline",
        metavar="X",
        help="draw a horizontal line at this number, or at the score of this rule or run",
    )
    plot.add_argument(
        "--env", metavar="X", help="where the baseline plays (default: the runs' env)"
    )
    plot.add_argument(
        "--out", default="plot.png", metavar="FILE", help="a .png or .svg file (default: plot.png)"
    )


def _export(commands: Any) -> None:
    export = commands.add_parser(
        "export",
        help="write a policy as ONNX",
        usage="paramserver export RUN --onnx FILE [options]",
        description="The file maps the env's observation to its action, and needs no Python.",
    )
    _add_policy(export, "a run folder or a policy file")
    export.add_argument("--onnx", required=True, metavar="FILE", help="the .onnx file to write")
    export.add_argument(
        "--action-masks",
        action="store_true",
        help="add an input for masks, even if the policy does not need one",
    )
    export.add_argument(
        "--batch-size",
        metavar="N",
        help="fix the batch at this size, as C code generators need (default: any size)",
    )
    export.add_argument("--agent", metavar="NAME", help="export only this agent's separate policy")


def _doctor(commands: Any) -> None:
    about = (
        "It checks the ranks, the hosts and the links between them, and says what to change. "
        "Run it alone, or under the launcher that you train with."
    )
    doctor = commands.add_parser("doctor", help="check MPI, hosts and links", description=about)
    doctor.add_argument(
        "--srun-mpi", action="store_true", help="only print the value that srun's --mpi needs"
    )


def _slurm(commands: Any) -> None:
    slurm = commands.add_parser(
        "slurm",
        help="write or submit a SLURM job",
        usage="paramserver slurm [options] (--env ENV --out DIR [settings] | --script FILE ...)",
        description=(
            "It prints a batch script for train with these settings, and --submit hands that to "
            "sbatch. The job checkpoints before its time limit, requeues itself and resumes."
        ),
    )
    slurm.add_argument(
        "--submit", action="store_true", help="submit the script instead of printing it"
    )
    slurm.add_argument(
        "--nodes", metavar="N", help="nodes to ask for; alone, it gives one rank on each"
    )
    slurm.add_argument(
        "--tasks", metavar="N", help="ranks in all (default: --learners plus --explorers)"
    )
    slurm.add_argument(
        "--cores-per-explorer",
        metavar="N",
        help="cores of each rank, for simulators with several processes or threads",
    )
    slurm.add_argument(
        "--time", metavar="T", help="the time limit until each requeue, as in 4:00:00"
    )
    slurm.add_argument(
        "--sbatch",
        metavar="NAME=X",
        help="other long options of sbatch, as in partition=gpu exclusive",
        **_MANY,
    )
    slurm.add_argument(
        "--setup", metavar="LINE", help="shell lines to run first, as in 'module load gcc'", **_MANY
    )
    slurm.add_argument(
        "--seeds", metavar="N", help="a job array with one run per seed, in OUT/seed-N", **_MANY
    )
    _add_search(slurm, "run tune with this many trials, in place of train")
    slurm.add_argument(
        "--script",
        nargs=REMAINDER,
        help="run your Python script in place of train; all words after it are its arguments",
    )
    _add_training(slurm)


def _relaunch(commands: Any) -> None:
    relaunch = commands.add_parser(
        "should-relaunch",
        help="tell a shell loop whether to start a job again",
        description="It exits with 0 if the job lost a rank and may go on from its checkpoint. The "
        "job and this command need the same file name in PARAMSERVER_RELAUNCH_FILE.",
    )
    relaunch.add_argument("status", type=int, help="the launcher's exit status")


def _convert_demos(commands: Any) -> None:
    convert = commands.add_parser(
        "convert-demos",
        help="convert a demo_file of OpenAI baselines",
        description="The old file holds pickles, which can run code. Convert only what you trust.",
    )
    convert.add_argument("old", metavar="OLD.npz", help="the file of OpenAI baselines")
    convert.add_argument("new", metavar="NEW.npz", help="the file to write, for train --demos")
    convert.add_argument("--env", required=True, help="the goal env, which supplies the rewards")


def parse(argv: list[str]) -> dict[str, Any]:
    """The options by name, with the command under `command`."""
    # --batch_size is --batch-size.
    ours = argv.index("--script") if "--script" in argv else len(argv)
    mended = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), w) for w in argv[:ours]]
    argv = mended + argv[ours:]
    parsed, extra = _parser().parse_known_args(argv or ["--help"])
    options = vars(parsed)
    for word in extra:
        if word.startswith("--") and parsed.command in ("train", "check", "tune", "slurm"):
            raise settings.unknown(word.partition("=")[0], options.keys() - {"command"})
    if extra:
        raise InputError(f"{extra[0]} is not an option. See paramserver {parsed.command} --help.")
    for name, value in options.items():
        if isinstance(value, list) and name in FIELDS and FIELDS[name].parse is not parsers.paths:
            options[name] = value if name in KEYWORDS and len(value) > 1 else " ".join(value)
    return options
