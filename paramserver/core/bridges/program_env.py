"""An env around a program in any language, which speaks lines of numbers over two pipes."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gymnasium.spaces import Discrete

from paramserver.core.bridges import spaces
from paramserver.core.bridges.bridge import Bridge, Report
from paramserver.core.bridges.program import SEVERAL_WRITERS, Program
from paramserver.core.errors import InputError

_GOES_ON, _TERMINATED, _TRUNCATED = 0, 1, 2
# After its last line, a program gets this long to write its results and exit. A persistent one
# has had that time already, and only needs to notice the end of its pipe.
_EXIT_SECONDS, _PERSISTENT_EXIT_SECONDS = 20.0, 1.0
# Fortran may write 1.5D+03, and 1.5-100 where the exponent has three digits.
_FORTRAN_EXPONENT = re.compile(rb"(?<=[\d.])(?:[dD]|(?=[+-]\d{3}\b))")

StrPath = str | os.PathLike[str]


class ProgramEnv(Bridge):
    """`command` runs in its own copy of `folder`, once for each episode unless it is `persistent`.

    `info` names the numbers that follow the observation on each line.
    """

    def __init__(
        self,
        command: Sequence[StrPath] | StrPath,
        observation_space: Any,
        action_space: Any,
        folder: StrPath | None = None,
        info: Sequence[str] = (),
        persistent: bool = False,
    ) -> None:
        super().__init__(observation_space, action_space)
        self._folder = None if folder is None else Path(folder).expanduser().resolve()
        if self._folder is not None and not self._folder.is_dir():
            raise InputError(f"there is no folder {folder}. Check the path.")
        if not isinstance(persistent, bool):
            raise InputError(f"persistent must be true or false, not {persistent!r}.")
        self._command, self._persistent = _words(command, self._folder), persistent
        self._info = [info] if isinstance(info, str) else list(info)
        self._size = spaces.size(self.observation_space)
        spaces.size(self.action_space)
        self._program: Program | None = None
        self._has_ended = False

    def _begin(self, seed: int) -> Report:
        program = self._program or Program(self._command, self._folder, self._timeout)
        self._program = program
        has_ended, self._has_ended = self._has_ended, False
        if not (self._persistent and has_ended and program.is_running):
            program.stop(_EXIT_SECONDS if has_ended else 0)
            program.start(seed)
        if self._persistent:
            program.write(str(seed), is_seed=True)
        return self._report(program)

    def _answer(self, action: Any) -> Report:
        program = self._program
        assert program is not None
        program.write(" ".join(map(repr, spaces.to_numbers(self.action_space, action))))
        return self._report(program)

    def _report(self, program: Program) -> Report:
        line = program.read()
        try:
            report = self._parsed(line)
        except ValueError as error:
            text = line[:200].decode(errors="replace")
            raise program.failure(f"wrote a wrong line, {text!r}: {error}.") from None
        self._has_ended = report.terminated or report.truncated
        return report

    def _parsed(self, line: bytes) -> Report:
        if b"\n" in line:
            raise ValueError(f"it has several lines for one action. {SEVERAL_WRITERS}")
        numbers, end = _numbers(line), 2 + self._size
        if len(numbers) != end + len(self._info):
            parts = f"the status, the reward, {self._size} for the observation"
            parts += f", and {len(self._info)} for info" if self._info else ""
            if isinstance(self.observation_space, Discrete):
                parts += ". For several numbers, write observation_space as bounds, not as a count"
            raise ValueError(f"it has {len(numbers)} numbers, and needs {parts}")
        if (status := numbers[0]) not in (_GOES_ON, _TERMINATED, _TRUNCATED):
            raise ValueError("its status must be 0 to go on, 1 if terminated or 2 if truncated")
        if (total := sum(numbers[1:end])) - total:
            raise ValueError("its reward and its observation must be finite")
        observation = spaces.from_numbers(self.observation_space, numbers[2:end])
        info = dict(zip(self._info, numbers[end:], strict=True))
        return Report(observation, numbers[1], status == _TERMINATED, status == _TRUNCATED, info)

    def close(self) -> None:
        program, self._program, self._is_waiting = self._program, None, False
        if program is not None:
            try:
                if self._has_ended:
                    program.stop(_PERSISTENT_EXIT_SECONDS if self._persistent else _EXIT_SECONDS)
            finally:
                program.close()


def _numbers(line: bytes) -> list[float]:
    try:
        return list(map(float, line.split()))
    except ValueError:
        words = _FORTRAN_EXPONENT.sub(b"e", line).replace(b",", b" ").split()
    try:
        return list(map(float, words))
    except ValueError:
        raise ValueError("it may hold only numbers, with spaces between them") from None


def _words(command: Any, folder: Path | None) -> list[str]:
    """A program such as ./solver is looked for in `folder`, and then in the working folder."""
    try:
        given = shlex.split(command) if isinstance(command, str) else command
        program, *arguments = map(str, [given] if isinstance(given, os.PathLike) else given)
    except (TypeError, ValueError):
        raise InputError(
            f'command is {command!r}. Give a list of words, such as ["./solver", "--fast"].'
        ) from None
    program = os.path.expanduser(program)
    if os.sep in program and not (folder and (folder / program).exists()):
        program = os.path.abspath(program)
    return [program, *arguments]
