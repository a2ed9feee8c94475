"""The command line. Each command imports only what it needs."""

import contextlib
import json
import os
import signal
import sys
import traceback
from typing import Any, NoReturn

from paramserver.cli import flags
from paramserver.core.errors import Error, Stopped
from paramserver.core.system import launcher_env, signals


def _run(argv: list[str]) -> None:
    if (launch := launcher_env.launch()) is not None:
        from paramserver.launch import rank

        if launch.rank and "--json" in argv:
            os.dup2(2, 1)
        # Only rank 0 comes back, so there is one message whatever is wrong.
        rank.enter()
    options = flags.parse(argv)
    match options.pop("command"):
        case "train":
            from paramserver.api import train

            train(**options)
        case "eval":
            _score(options.pop("json"), options)
        case "play":
            from paramserver.tools.play import play

            play(**options)
        case "plot":
            from paramserver.tools.plotting import plot

            plot(*options.pop("runs"), **options)
            print(f"Wrote {options['out']}.")
        case "export":
            from paramserver.tools.export import export

            print(export(**options))
        case "slurm":
            from paramserver.cli.slurm_command import command

            print(command(**options))
        case "doctor":
            from paramserver import api
            from paramserver.core.comm import mpi

            print(mpi.srun_plugin() if options["srun_mpi"] else api.check())
        case "convert-demos":
            from paramserver.tools.convert_demos import convert_demos

            print(convert_demos(**options))


def _score(as_json: bool, options: dict[str, Any]) -> None:
    from paramserver import api
    from paramserver.client import display
    from paramserver.core.score import digest

    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        score = api.evaluate(**options)
    episodes = {"returns": score.returns, "lengths": score.lengths, "seeds": score.seeds}
    print(json.dumps(digest(score) | episodes) if as_json else display.score_line(digest(score)))


def main() -> NoReturn:
    status = 0
    # Under `python -m`, a user's own learner.py or random.py would come before everything else.
    if sys.path and sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))
    # Commands that have no ranks to stop in order leave the signals as they are.
    has_ranks = launcher_env.launch() is not None or sys.argv[1:2] in (
        ["train"],
        ["eval"],
        ["doctor"],
    )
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
        if launcher_env.launch() is not None:
            from paramserver.launch import rank

            rank.exit_now(status)
    sys.exit(status)
