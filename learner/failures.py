"""Names the cause of a failure on rank 0."""

import re
import socket
import traceback

from paramserver.core.errors import DiskError, Error, RunError, is_disk_error

# XLA and Python's threads raise a plain RuntimeError, so only its text shows this.
_OUT_OF_MEMORY = "RESOURCE_EXHAUSTED|bad_alloc|can't start new thread|Cannot allocate memory"


def explained(error: BaseException) -> Error:
    """Any failure on rank 0, as the error that the user gets."""
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError) and is_disk_error(error):
        return DiskError(
            f"cannot write {error.filename or 'to the run folder'}: {error.strerror}. The last "
            "whole checkpoint is kept. Make room, then continue with --resume."
        )
    may_be_memory = isinstance(error, RuntimeError | OSError | ImportError)
    if isinstance(error, MemoryError) or (may_be_memory and re.search(_OUT_OF_MEMORY, str(error))):
        return RunError(
            f"rank 0 ran out of memory ({str(error)[:200] or 'MemoryError'}). Give the job more "
            "memory, or use a smaller net_arch, batch_size or buffer_size."
        )
    trace = "".join(traceback.format_exception(error)).rstrip()
    return RunError(f"rank 0 on {socket.gethostname()}: {trace}")
