"""A Slurm cluster of one node on loopback, with its own config, key and state."""

import contextlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from support.sweeps import wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
KillWait=5
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES
"""


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def _says(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@contextlib.contextmanager
def cluster(monkeypatch):
    """Needs root. Slurm's commands reach this cluster and no other, through SLURM_CONF."""
    host = socket.gethostname().partition(".")[0]
    assert socket.gethostbyname(host).startswith("127."), "Slurm would listen beyond loopback."
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        home.chmod(0o755)
        (home / "slurm.conf").write_text(CONFIG.format(host=host, home=home, ports=_free_ports()))
        (home / "key").touch(0o600)
        (home / "key").write_bytes(os.urandom(128))
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)

        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{option}={home / name}" for option, name in files.items()))
        wait_until((home / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: _says("sinfo", "--noheader", "--format=%T") == "idle", 60)
        try:
            yield
        finally:
            _says("scancel", "--partition=main")
            wait_until(lambda: not _says("squeue", "--noheader"), 60)
