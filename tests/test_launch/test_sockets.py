"""A job on one host can be reached from that host alone, and a site's choice of MPI stands."""

import os
import re
import signal
import sys
import uuid
from pathlib import Path

import pytest

from paramserver.core.system import embedded_mpi

from helpers.commands import COMMAND, Job, mpiexec, run, train_command, until
from helpers.run_files import records
from helpers.short_runs import SHORT
from helpers.testbeds import call, namespace, require

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("launcher", [(), mpiexec(3)], ids=["local", "mpiexec"])
def test_a_job_on_one_host_listens_on_loopback_alone(launcher):
    require("ip", "ss", "unshare", root=True)
    large = {**SHORT, "net_arch": [256, 256], "batch_size": 128, "learners": 2, "steps": 1e9}
    with namespace(f"sockets-{uuid.uuid4().hex[:8]}") as inside:
        call(*inside, "ip", "link", "add", "eth0", "type", "veth", "peer", "eth1")
        call(*inside, "ip", "addr", "add", "10.77.0.1/24", "dev", "eth0")
        for link in ("eth0", "eth1"):
            call(*inside, "ip", "link", "set", link, "up")
        # This host's name stands for its outward address, as on a cluster.
        named = [*inside, "unshare", "--uts", "sh", "-c", 'hostname 10.77.0.1; exec "$@"', "sh"]
        with Job(train_command("toys:Walk", [*named, *launcher], **large, explorers=1)) as job:
            until(lambda: any(record["updates"] for record in records("run")))
            listed = call(
                *inside, "ss", "--listening", "--tcp", "--udp", "--numeric", "--no-header"
            )
            job.process.send_signal(signal.SIGTERM)
            job.end(75)
    addresses = [line.split()[4] for line in listed.splitlines()]
    assert len(addresses) >= 3  # The learners' coordinator, and Gloo on each.
    assert [a for a in addresses if not re.match(r"(\[::ffff:)?127\.0\.0\.1|.*%lo:", a)] == []


PMIX = {"SLURM_PMIX_MAPPING_SERV": "(vector,(0,1,1))"}


def library(**variables):
    source = (
        "from paramserver.core.comm import mpi as m; print(m.library(), m._is_embedded(m._load()))"
    )
    return run([sys.executable, "-c", source], env=variables).out.split()


def test_the_library_that_the_user_names_is_loaded_under_any_launcher():
    require("ompi_info")
    assert library(**PMIX)[0] == "Open"
    name, _, is_embedded = library(**PMIX, MPI4PY_LIBMPI=embedded_mpi.find(embedded_mpi.LIBRARY))
    assert (name, is_embedded) == ("MPICH", "True")


def test_a_sites_mpich_is_not_taken_for_the_embedded_one():
    embedded = Path(embedded_mpi.find(embedded_mpi.LIBRARY)).resolve()
    Path("site").mkdir()
    Path("site", embedded.name).write_bytes(embedded.read_bytes())
    for other in embedded.parent.iterdir():
        if other != embedded:
            Path("site", other.name).symlink_to(other)
    site = {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": os.path.abspath("site")}
    assert library(**site)[::2] == ["MPICH", "False"]


def test_the_batch_scripts_take_the_users_plugin_for_srun():
    asked = [*COMMAND, "doctor", "--srun-mpi"]
    assert run(asked, env={"SLURM_MPI_TYPE": "cray_shasta"}).out == "cray_shasta\n"
