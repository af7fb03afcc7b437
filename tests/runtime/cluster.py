"""Machines made of namespaces, with a real sshd and a real Slurm. Nothing here listens on the host's network."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import psutil

from tests.store.servers import require
from tests.support import wait_for

INTERFACE = "link0"


def program(name):
    return require(name, shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"))


class Machine:
    """A network, a host name and a /run of its own. It lasts as long as a process that only waits."""

    def __init__(self, name, address):
        require("root, who may make namespaces,", os.geteuid() == 0)
        self.name, self.address, self._daemons = name, address, []
        script = f"hostname {name} && mount -t tmpfs tmpfs /run && echo up && read -r _"
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", script]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._holder.stdout.readline() == "up\n"
        self.pid = self._holder.pid
        self._network = Path(f"/proc/{self.pid}/ns/net").readlink()
        assert self._network != Path("/proc/self/ns/net").readlink()
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--wd=."]
        self.ip("link set lo up")

    def run(self, *command, check=True, **options):
        return subprocess.run([*self.enter, *command], check=check, capture_output=True, text=True, **options)

    def ip(self, words):
        self.run(program("ip"), *words.split())

    def start(self, name, *arguments, **options):
        command = [*self.enter, program(name), *arguments]
        self._daemons.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, **options))

    def path(self, name):
        """One of its files, as the test reaches it."""
        return Path(f"/proc/{self.pid}/root{name}")

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != self.pid and Path(f"/proc/{process.pid}/ns/net").readlink() == self._network:
                    found.append(process)
        return found

    def commands(self, other_than=()):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [] if process.name().startswith(other_than) else [process.cmdline()]
        return found

    def kill_everything(self):
        while victims := self.processes():
            for process in victims:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def close(self):
        self.kill_everything()
        self._holder.communicate()
        for daemon in self._daemons:
            daemon.wait()


@contextlib.contextmanager
def two_machines():
    with (
        contextlib.closing(Machine("head", "10.0.0.1")) as head,
        contextlib.closing(Machine("node1", "10.0.0.2")) as node,
    ):
        head.ip(f"link add {INTERFACE} type veth peer name {INTERFACE} netns {node.pid}")
        for machine in head, node:
            machine.ip(f"address add {machine.address}/24 dev {INTERFACE}")
            machine.ip(f"link set {INTERFACE} up")
        yield head, node


def serve_ssh(head, node, folder):
    """Return the command by which `head` reaches `node`, whose temporary files go to its own /run/tmp."""
    for key in "host", "user":
        subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text(f"{node.address} {(folder / 'host.pub').read_text()}")
    (folder / "sshd").write_text(
        f"ListenAddress {node.address}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "StrictModes no\nPasswordAuthentication no\nSetEnv TMPDIR=/run/tmp\n"
    )
    (folder / "ssh").write_text(
        f"Host {node.name}\nHostName {node.address}\nIdentityFile {folder}/user\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known\nBatchMode yes\nConnectTimeout 10\n"
    )
    node.run("mkdir", "/run/sshd", "/run/tmp")
    node.start("sshd", "-D", "-f", folder / "sshd")
    command = ["ssh", "-F", f"{folder}/ssh", node.name]
    wait_for(lambda: head.run(*command, "hostname", check=False).stdout == f"{node.name}\n")
    return " ".join(command)


SLURM = """
ClusterName=test
SlurmctldHost={name}({address})
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MailProg=/bin/true
NodeName={name} NodeAddr={address} CPUs=2
PartitionName=all Nodes={name} Default=YES State=UP
"""


def serve_slurm(machine, folder):
    """Return the variables that lead Slurm's commands to it."""
    (folder / "slurm.conf").write_text(SLURM.format(name=machine.name, address=machine.address))
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    machine.run("mkdir", "/run/state", "/run/spool")
    machine.run(program("mungekey"), "--keyfile=/run/munge.key")
    files = [f"--{name}-file=/run/munge.{name}" for name in ("key", "pid", "seed")]
    machine.start("munged", "--foreground", "--force", "--socket=/run/munge.socket", *files)
    wait_for(machine.path("/run/munge.socket").exists)
    for daemon in "slurmctld", "slurmd":
        machine.start(daemon, "-D", env=os.environ | variables)
    state = [program("sinfo"), "--noheader", "--format=%T"]
    wait_for(lambda: machine.run(*state, check=False, env=os.environ | variables).stdout == "idle\n")
    return variables
