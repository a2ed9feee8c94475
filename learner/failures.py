"""Puts whatever goes wrong on rank 0 into words."""

import errno
import socket
import traceback

from paramserver.core.errors import Error, RunError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def explained(error: BaseException) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return RunError(
            f"cannot write {error.filename or 'to the run folder'}: {error.strerror}. The last "
            "whole checkpoint is kept. Make room, then continue with --resume."
        )
    trace = "".join(traceback.format_exception(error)).rstrip()
    return RunError(f"rank 0 on {socket.gethostname()}: {trace}")
