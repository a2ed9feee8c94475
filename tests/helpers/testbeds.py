"""A two-node SLURM and two TCP hosts on one machine, in network namespaces with no route out."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from helpers.commands import BIN, until

SLURM_CONF = """\
ClusterName=testbed
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={dir}/munge.sock
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/spool-%n
SlurmctldPidFile={dir}/ctld.pid
SlurmdPidFile={dir}/%n.pid
SlurmctldLogFile={dir}/ctld.log
SlurmdLogFile={dir}/%n.log
TmpFS={dir}/tmp-%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=16818 CPUs=8 RealMemory=8000
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=16819 CPUs=8 RealMemory=8000
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""

# mpiexec calls this in place of ssh: [-OPTION...] 10.77.0.N COMMAND...
ENTER_HOST = """\
#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
number=${{1##*.}}
shift
exec ip netns exec {prefix}$number unshare --uts sh -c "hostname host$number; $*"
"""


def require(*programs, root=False, module=None):
    missing = [program for program in programs if not shutil.which(program)]
    missing += ["root"] if root and os.geteuid() else []
    missing += [module] if module and not importlib.util.find_spec(module) else []
    if missing:
        give_up = pytest.fail if "PARAMSERVER_TESTS_MAY_NOT_SKIP" in os.environ else pytest.skip
        give_up(f"this test needs {', '.join(missing)}")


def call(*words, **options):
    command = [str(word) for word in words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@contextlib.contextmanager
def namespace(name):
    call("ip", "netns", "add", name)
    try:
        call("ip", "-n", name, "link", "set", "lo", "up")
        yield ["ip", "netns", "exec", name]
    finally:
        # Whatever runs in this namespace was started here.
        for pid in call("ip", "netns", "pids", name).split():
            with contextlib.suppress(psutil.Error):
                psutil.Process(int(pid)).kill()
        call("ip", "netns", "del", name)


@contextlib.contextmanager
def slurm():
    """Yields a function that runs a command on the cluster, and returns what it printed."""
    require("ip", "munged", "slurmctld", "slurmd", "sbatch", root=True)
    name = f"slurm-{uuid.uuid4().hex[:8]}"
    with tempfile.TemporaryDirectory() as text, namespace(name) as inside:
        folder = Path(text)
        folder.chmod(0o755)
        for part in ("state", "spool-n1", "spool-n2", "tmp-n1", "tmp-n2"):
            (folder / part).mkdir()
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(SLURM_CONF.format(dir=folder, host=host))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        # SLURM cannot resolve addresses on a machine that has only 127.0.0.1.
        call(*inside, "ip", "addr", "add", "127.0.0.2/8", "dev", "lo")

        def on_cluster(*words, **variables):
            path = f"{BIN}:{os.environ['PATH']}"
            env = {
                **os.environ,
                "SLURM_CONF": str(folder / "slurm.conf"),
                "PATH": path,
                # Fills new memory with junk, as in a process that has used much before MPI starts.
                "MALLOC_PERTURB_": "85",
                **variables,
            }
            return call(*inside, *words, env=env)

        call("mungekey", "--create", "--keyfile", folder / "munge.key")
        files = {
            "key-file": "key",
            "socket": "sock",
            "pid-file": "pid",
            "log-file": "log",
            "seed-file": "seed",
        }
        on_cluster("munged", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()))
        on_cluster("slurmctld", "-c")
        for node in ("n1", "n2"):
            on_cluster("slurmd", "-N", node)
        until(lambda: on_cluster("sinfo", "-h", "-t", "idle", "-o", "%D") == "2")
        yield on_cluster


@contextlib.contextmanager
def two_hosts(host_file):
    """Yields the words that launch ranks on both hosts, and a function that cuts their link."""
    require("ip", "unshare", root=True)
    prefix = f"host-{uuid.uuid4().hex[:8]}-"
    with namespace(f"{prefix}1") as one, namespace(f"{prefix}2") as two:
        call(
            *one, "ip", "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", f"{prefix}2"
        )
        for number, inside in enumerate((one, two), 1):
            call(*inside, "ip", "addr", "add", f"10.77.0.{number}/24", "dev", "eth0")
            call(*inside, "ip", "link", "set", "eth0", "up")
        until(lambda: all("state UP" in call(*h, "ip", "link", "show", "eth0") for h in (one, two)))
        enter = Path("enter-host").absolute()
        enter.write_text(ENTER_HOST.format(prefix=prefix))
        enter.chmod(0o755)
        tcp = ["env", "MPIR_CVAR_CH4_NETMOD=ofi", "FI_PROVIDER=tcp", "FI_TCP_IFACE=eth0"]
        options = ["-launcher", "ssh", "-launcher-exec", enter, "-iface", "eth0", "-f", host_file]
        launcher = [*one, *tcp, BIN / "mpiexec", *options]
        yield launcher, lambda: call(*two, "ip", "link", "set", "eth0", "down")
