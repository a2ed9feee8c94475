"""Stored files: replaced atomically, named by format and version, and checksummed."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paramserver.core.errors import InputError
from paramserver.core.formats import codec
from paramserver.core.formats.migrations import VERSIONS, check_version, migrate

MAX_FILE_BYTES = 2**31
_MAX_PIPED_BYTES = 2**26
_HEADER_BYTES = 100
_SMALLER = "Use a smaller network, fewer envs or smaller spaces."
TEMPORARY = ".tmp"
_BAD_DATA = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)

# What a run folder holds.
CONFIG, METRICS, SUMMARY = "config.toml", "metrics.jsonl", "summary.json"
CHECKPOINTS = "checkpoints"
# The run's policy, that with the highest score, and the last one where it is not the run's.
POLICIES = POLICY, BEST, LAST = "policy.msgpack", "best.msgpack", "last.msgpack"


class DamagedFileError(InputError):
    """A stored file is missing, cut off or changed."""


def replace(path: Path, data: bytes, before_commit: Callable[[], None] = lambda: None) -> None:
    """After a crash at any moment, `path` holds either its old content or all of `data`."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}{TEMPORARY}")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        before_commit()
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def save(path: Path, data: bytes) -> None:
    """Writes a file whose name the user has chosen."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace(path, data)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Use another path.") from None


def seal(kind: str, content: Any) -> bytes:
    """It refuses content that `read` would refuse."""
    body = codec.encode(content)
    try:
        if len(body) > MAX_FILE_BYTES - _HEADER_BYTES:
            raise codec.DecodeError(f"it has {len(body):,} bytes, and the limit is 2 GiB")
        codec.decode(body)
    except codec.DecodeError as error:
        raise InputError(f"the {kind} is too large to store: {error}. {_SMALLER}") from None
    header = {"format": f"paramserver-{kind}", "format_version": VERSIONS[kind]}
    return codec.encode({**header, "crc32": zlib.crc32(body, VERSIONS[kind]), "body": body})


def unseal(kind: str, data: bytes, source: object) -> Any:
    """The content of a sealed file, migrated to the current version."""
    with reading(source, kind):
        fields = codec.decode(data)
        if fields["format"] != f"paramserver-{kind}":
            raise ValueError("it holds something else")
        version = fields["format_version"]
        if type(version) is not int or zlib.crc32(fields["body"], version) != fields["crc32"]:
            newer = f", or format version {version} is too new" if version != VERSIONS[kind] else ""
            raise ValueError(f"its checksum does not match{newer}")
    check_version(kind, version, source)
    with reading(source, kind):
        return migrate(kind, version, codec.decode(fields["body"]))


def read(kind: str, path: Path) -> Any:
    return unseal(kind, read_bytes(path, MAX_FILE_BYTES), path)


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        # A pipe or a device has no size, and may have no end.
        size = path.stat().st_size if path.is_file() else min(limit, _MAX_PIPED_BYTES)
        if size <= limit:
            with path.open("rb") as file:
                return file.read(size)
    except FileNotFoundError as error:
        raise DamagedFileError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except OSError as error:  # This may pass, so it must not count as damage.
        raise InputError(f"cannot read {path}: {error.strerror}. Check the file.") from None
    raise DamagedFileError(f"{path} is over the limit of {limit:,} bytes. Is it the right file?")


def manifests(run: Path) -> list[tuple[int, Path]]:
    """The number and the file of each of a run's checkpoints, the newest first."""
    found = [(path.stem[6:], path) for path in (run / CHECKPOINTS).glob("state-*.msgpack")]
    return sorted(((int(n), path) for n, path in found if n.isdecimal()), reverse=True)


def is_run(folder: Path) -> bool:
    signs = (os.path.exists(folder / name) for name in (METRICS, POLICY))
    return any(signs) or bool(manifests(folder))


def runs_in(folder: Path) -> list[Path]:
    """The runs in `folder` and up to two levels below, as seeds and searches leave them."""
    places = [place for depth in ("*/", "*/*/") for place in folder.glob(depth)]
    return sorted(place for place in (folder, *places) if is_run(place))


def holds_several_runs(folder: Path) -> bool:
    return not is_run(folder) and bool(runs_in(folder))


def newer(source: object, sign: object) -> InputError:
    return InputError(f"{source} was written by a newer paramserver ({sign}). Upgrade paramserver.")


@contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """Whatever goes wrong while making sense of a file's content becomes one message."""
    try:
        yield
    except codec.UnknownFieldError as error:
        raise newer(source, error) from None
    except _BAD_DATA as e:
        raise DamagedFileError(
            f"{source} is cut off, damaged or not a paramserver {kind} ({str(e)[:200]}). "
            "Copy it again from where it came."
        ) from None
