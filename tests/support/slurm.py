"""A real Slurm of one machine. It has a network of its own with only loopback, and all its state is in one folder."""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest

# Without a second address, the resolver takes the machine to have no IPv4, and knows no `localhost`.
NETWORK = "ip link set lo up; ip address add 127.0.0.2/8 dev lo; echo; exec sleep infinity"
CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
PluginDir={plugins}
PlugStackConfig=/dev/null
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=100
NodeName=first NodeAddr=127.0.0.1 NodeHostname=localhost Port=17001 CPUs=8
NodeName=second NodeAddr=127.0.0.1 NodeHostname=localhost Port=17002 CPUs=8
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=600
PartitionName=high Nodes=ALL PriorityTier=2
"""


def unpack_debians(folder):
    """The packages are not installed, since that would start their services."""
    (folder / "debs/partial").mkdir(parents=True)
    options = [
        "-qq",
        "--download-only",
        "--reinstall",
        "--no-install-recommends",
        f"-oDir::Cache::archives={folder}/debs",
    ]
    packages = ["slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins"]
    subprocess.run(["apt-get", "install", *options, *packages], check=True, capture_output=True)
    for package in folder.glob("debs/*.deb"):
        subprocess.run(["dpkg", "--extract", package, folder / "root"], check=True)
    return folder / "root/usr"


class Slurm:
    def __init__(self, folder, usr):
        self.folder, self.usr = folder, usr
        plugins = next(usr.glob("lib/*/slurm-wlm"))
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, plugins=plugins))
        self.variables = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{usr / 'bin'}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
        }
        self.inside = []

    def __call__(self, *command, variables=os.environ):
        command, variables = [*self.inside, *map(str, command)], {**variables, **self.variables}
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def state(self, job):
        return self("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")

    def until(self, condition, job):
        """A job that has ended will never meet the condition."""
        while True:
            ended = self.state(job) in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")
            if condition():
                return
            assert not ended, "".join(log.read_text() for log in self.folder.glob(f"job-{job}.log"))
            time.sleep(1)

    def submit(self, *arguments, variables=os.environ):
        return self("sbatch", "--parsable", f"--output={self.folder}/job-%j.log", *arguments, variables=variables)

    def start_again(self, job):
        """Slurm would hold a requeued job back for two minutes. Within the second of its end, it cannot start."""
        self.until(lambda: self.state(job) == "PENDING", job)
        self("scontrol", "update", f"JobId={job}", "StartTime=now+3")

    def log(self, job):
        path = self.folder / f"job-{job}.log"
        return path.read_text() if path.exists() else ""


@contextmanager
def real_slurm(folder):
    if os.getuid() or not shutil.which("apt-get") or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("This needs root on Debian, and a network namespace.")
    slurm = Slurm(folder, unpack_debians(folder))
    with ExitStack() as stack:

        def start(*command, **options):
            variables = {**os.environ, **slurm.variables}
            process = stack.enter_context(subprocess.Popen([*slurm.inside, *command], env=variables, **options))
            stack.callback(process.terminate)
            return process

        network = start("unshare", "--net", "sh", "-c", NETWORK, stdout=-1)
        network.stdout.readline()
        slurm.inside = ["nsenter", f"--target={network.pid}", "--net"]
        (folder / "state").mkdir()
        programs = {name: next(slurm.usr.glob(f"sbin/{name}*")) for name in ("slurmctld", "slurmd", "slurmstepd")}
        start(programs["slurmctld"], "-D")
        for node in ("first", "second"):
            (folder / f"spool-{node}").mkdir()
            start(programs["slurmd"], "-D", "-N", node, "-d", programs["slurmstepd"])
        try:
            yield slurm
        finally:
            slurm("scancel", "--user=root", "--full", "--signal=KILL")
            while slurm("squeue", "--noheader"):
                time.sleep(1)
