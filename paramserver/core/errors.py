"""The exceptions of the public API. Each one knows the command's exit status."""

import errno
import os
import sys
import traceback


class Error(Exception):
    """The base of everything that paramserver raises."""

    exit_status = 1


class InputError(Error, ValueError):
    """A setting, a file or an argument is wrong. The message names the cause and the fix."""

    exit_status = 2


class RunError(Error):
    """A job failed after it had started, for instance because an env raised."""


class SimulatorError(RunError):
    """A bridge's simulator has broken the protocol. The text says all, so it needs no traceback."""


class DiskError(RunError):
    """The disk is full or read-only, which says nothing of the run's settings."""


class FolderError(InputError):
    """The run's folder cannot be used, which says nothing of its settings."""


class Diverged(RunError):
    """The networks' numbers are no longer finite."""


class Stopped(Error, SystemExit):
    """A signal stopped the job. A training run has a checkpoint, and `resume` continues it.

    It is also a `SystemExit`, so a script that does not catch it exits with status 75.
    """

    exit_status = 75

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.code, self.reason = self.exit_status, reason


_KINDS = {kind.__name__: kind for kind in (InputError, FolderError, RunError, DiskError, Diverged)}


def kind_of(error: BaseException) -> str:
    """The name under which an error crosses to another process."""
    return next((cls.__name__ for cls in type(error).__mro__ if cls in _KINDS.values()), "RunError")


def of_kind(kind: str, text: str) -> Error:
    return _KINDS[kind](text)


def is_disk_error(error: BaseException) -> bool:
    numbers = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS
    return isinstance(error, OSError) and error.errno in numbers


def user_traceback(error: BaseException) -> str:
    """The traceback of a user's code, without our frame that called it."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def abort(message: str, status: int) -> None:
    """Ends the process from any thread, while its main thread may be stuck."""
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(status)
