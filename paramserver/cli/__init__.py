"""The command line. Each command imports only what it needs."""

import contextlib
import io
import os
import pkgutil
import signal
import sys
import traceback
from typing import NoReturn

from paramserver.cli import flags
from paramserver.core.errors import Error, Stopped
from paramserver.core.system import launcher_env, signals

# The function of each command. Any text that it returns is printed.
_COMMANDS = {
    "train": "paramserver.cli.commands:train",
    "tune": "paramserver.experiments.search:tune",
    "eval": "paramserver.cli.commands:score",
    "compare": "paramserver.cli.commands:compare",
    "play": "paramserver.tools.play:play",
    "plot": "paramserver.cli.commands:plot",
    "export": "paramserver.tools.export:export",
    "slurm": "paramserver.cli.slurm_command:command",
    "should-relaunch": "paramserver.launch.relaunch:command",
    "check": "paramserver.cli.commands:check",
    "doctor": "paramserver.cli.commands:doctor",
    "convert-demos": "paramserver.tools.convert_demos:convert_demos",
}
_WITH_RANKS = ("train", "tune", "eval", "compare", "check", "doctor")


def _run(argv: list[str]) -> None:
    if (launch := launcher_env.launch()) is not None:
        from paramserver.launch import rank

        if launch.rank and "--json" in argv:
            os.dup2(2, 1)
        # Only rank 0 comes back, so there is one message whatever is wrong.
        rank.enter()
        rank.collect_garbage_less_often()
    options = flags.parse(argv)
    del sys.argv[1:]  # An env that parses its own arguments must not see ours.
    command = pkgutil.resolve_name(_COMMANDS[options.pop("command")])
    if isinstance(text := command(**options), str):
        with contextlib.suppress(BrokenPipeError):  # The reader has had enough, as `head` has.
            print(text)


def main() -> NoReturn:
    status = 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # For file names that are not UTF-8.
    # Under `python -m`, a user's own learner.py or random.py would come before everything else.
    if sys.path and sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))
    # Commands that have no ranks to stop in order leave the signals as they are.
    has_ranks = launcher_env.launch() or sys.argv[1:2] in ([name] for name in _WITH_RANKS)
    with signals.catching() if has_ranks else contextlib.nullcontext():
        try:
            _run(sys.argv[1:])
        except Error as error:
            status = error.exit_status
            if not isinstance(error, Stopped):
                print(f"error: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            status = 128 + signal.SIGINT
        except SystemExit as done:
            status = int(done.code or 0)
        except Exception:
            status = 1
            traceback.print_exc()
        try:
            sys.stdout.flush()
        except BrokenPipeError:  # Python would try again as it exits, and print the error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if launcher_env.launch() is not None:
            from paramserver.launch import rank

            rank.exit_now(status)
    sys.exit(status)
