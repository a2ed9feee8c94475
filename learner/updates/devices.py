"""Where updates run: on one device, or on one device of each of several learners.

With several, XLA splits every batch among them and averages the gradients inside the compiled
update. An algorithm is the same code either way.
"""

import contextlib
import functools
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.backend
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax

from learner.updates import cards
from paramserver.core.errors import InputError, RunError
from paramserver.core.system import extras

# Before any backend starts: a card keeps its memory free for other runs.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_AXIS = "learners"
_MEETING_SECONDS = 60
_LOOPBACK = "127.0.0.1"
# JAX has no option for Gloo's address, so `connect` passes it through this function.
_make_gloo = _jax.make_gloo_tcp_collectives


def local(name: str, card: int) -> Any:
    """This process's device. `card` is the GPU that it may use."""
    cause = ""
    try:
        with _patient_threads():
            if name == "cpu" or (name == "auto" and jax.default_backend() != "gpu"):
                return jax.local_devices(backend="cpu")[0]
            found = [d for d in jax.local_devices(backend="cuda") if d.local_hardware_id == card]
        if found:
            return found[0]
    except RuntimeError as error:
        if name in ("auto", "cpu") or cards.identity(name, card) is not None:
            raise RunError(
                f"JAX could not start its device on {socket.gethostname()}: {error}\nIf a GPU is "
                "out of memory, free it, or use --device cuda:N for another or --device cpu."
            ) from None
        cause = f" JAX says: {error}"
    raise InputError(
        f"JAX finds no GPU cuda:{card} on {socket.gethostname()}. Use --device cpu, or a machine "
        f"with one and with JAX's CUDA plugin. {extras.install_extra('cuda')}{cause}"
    )


@contextlib.contextmanager
def _patient_threads() -> Iterator[None]:
    """On one of several learners, threads that start inside never preempt another as they wake.

    Gloo's thread spins on a lock that the sender holds. Where it takes the sender's core, an
    exchange lasts ten times as long.
    """
    if sys.platform != "linux" or not jax.distributed.is_initialized():
        yield
        return
    before = os.sched_getscheduler(0), os.sched_getparam(0)
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, *before)


def free_address(one_host: bool) -> str:
    """Where learners meet. Nobody is asked for a password there, so it is loopback if it can be."""
    with socket.socket() as probe:
        probe.bind((_LOOPBACK if one_host else socket.gethostname(), 0))
        address, port = probe.getsockname()
    if address.startswith("127.") and not one_host:
        raise InputError(
            f"{socket.gethostname()} calls itself {address}, which learners on other hosts cannot "
            "reach. Give it its real address in /etc/hosts, or put all learners on one host."
        )
    return f"{address}:{port}"


def connect(address: str, learners: int, rank: int) -> None:
    """Returns once all learners have called it. Each must `disconnect` when the job ends."""
    jax.extend.backend.clear_backends()
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    jax.distributed.initialize(
        address,
        learners,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=_MEETING_SECONDS,
    )
    host = address.rpartition(":")[0]
    if host == _LOOPBACK:
        # Gloo and NCCL would listen on the host's own address, whatever the coordinator does.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        _jax.make_gloo_tcp_collectives = functools.partial(_make_gloo, hostname=host)


def disconnect() -> None:
    if jax.distributed.is_initialized():
        jax.extend.backend.clear_backends()
        jax.distributed.shutdown()
        _jax.make_gloo_tcp_collectives = _make_gloo


def compiler_options(platform: str, deterministic: bool) -> dict[str, Any]:
    if platform == "cpu":
        # That pass removes the barriers of `xla_forms` before they can keep operations apart.
        return {
            "xla_cpu_prefer_vector_width": 512,
            "xla_disable_hlo_passes": "cse_barrier_expander",
        }
    # Learners compile at different times, so none may wait for the others' timings of kernels.
    options: dict[str, Any] = {"xla_gpu_shard_autotuning": False}
    if deterministic:  # A GPU otherwise adds in any order, and picks its kernels by timing them.
        options |= {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}
    return options


class Placement:
    def __init__(self, device: Any, whole_batches: bool, deterministic: bool) -> None:
        """With `whole_batches`, every learner gets all rows, since any may join a minibatch."""
        self.device, self._whole = device, whole_batches
        self._mesh, self._options = None, compiler_options(device.platform, deterministic)
        if jax.distributed.is_initialized():
            everyone = {d.process_index: d for d in reversed(jax.devices(device.platform))}
            if len(everyone) < jax.process_count():
                raise InputError("only some learners have a GPU. Give each one, or set device=cpu.")
            self._mesh = Mesh(np.array([everyone[rank] for rank in sorted(everyone)]), (_AXIS,))
        # Equal for placements that can share compiled code.
        self.key = device, self._mesh, whole_batches, *self._options

    def slices(self, sample: Any) -> list[Any]:
        """Each learner's part of batches of shape (updates, batch_size, ...)."""
        count = 1 if self._mesh is None else self._mesh.size
        if count == 1 or self._whole:
            return [sample] * count
        return [jax.tree.map(lambda x, i=i: np.split(x, count, 1)[i], sample) for i in range(count)]

    def put(self, tree: Any, sliced: bool = False) -> Any:
        """Starts moving arrays to the device. A `sliced` tree is this learner's from `slices`."""
        if self._mesh is None:
            return jax.device_put(tree, self.device)
        parts = PartitionSpec(None, _AXIS) if sliced and not self._whole else PartitionSpec()
        return jax.make_array_from_process_local_data(NamedSharding(self._mesh, parts), tree)

    def compiled(self, function: Any) -> Any:
        """It gives up its first argument, and every learner gets all of its results.

        Call it inside `context`.
        """
        options: dict[str, Any] = {"compiler_options": self._options}
        if self._mesh is not None:
            options["out_shardings"] = NamedSharding(self._mesh, PartitionSpec())
        return jax.jit(function, donate_argnums=0, **options)

    def context(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._mesh is None else jax.set_mesh(self._mesh)
