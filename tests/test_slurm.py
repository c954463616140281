"""A sweep on a real one-node SLURM, which this test starts on loopback and stops. Needs root, slurm-wlm and munge."""

import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from uda_nb.training.run import find_runs

pytestmark = pytest.mark.slurm

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=64000
PartitionName=patient Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def ask(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout.strip()


def wait_until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.fixture
def cluster(monkeypatch):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))  # a socket's path must be short
        folder.chmod(0o755)
        (folder / "spool").mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        host, ports = socket.gethostname().split(".")[0], (free_port(), free_port())
        (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, ports=ports, folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # version 2 would need systemd
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

        def start(*words):
            daemon = stack.enter_context(subprocess.Popen(words))
            stack.callback(daemon.terminate)

        files = {
            "socket": "munge.socket",
            "key-file": "munge.key",
            "pid-file": "munge.pid",
            "seed-file": "munge.seed",
        }
        start("munged", "--foreground", *(f"--{option}={folder / name}" for option, name in files.items()))
        wait_until((folder / "munge.socket").exists, 20)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle", 60)
        yield
        ask("scancel", "--me")
        wait_until(lambda: not ask("squeue", "--noheader"), 60)


def test_a_pre_empted_sweep_resumes_to_the_same_weights(cluster, out_dir, tmp_path):
    words = [
        "--dataset=mmwhs-phantom",
        "--method=source_only",
        "--direction=forward",
        "--fold=0",
        "--preset=smoke",
    ]
    command = [
        Path(sys.executable).with_name("uda-nb"),
        "sweep",
        *words,
        "--overrides=steps=7000",
        "--device=cpu",
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    on_cluster = [*command, f"--out-dir={out_dir}", "--slurm=partition=patient, cpus_per_task=1, mem=2G"]
    with subprocess.Popen(on_cluster, env=environment) as watcher:
        try:
            wait_until(
                lambda: watcher.poll() is not None or any(out_dir.glob("*/*/*/*/checkpoint.safetensors"))
            )
            assert not find_runs(out_dir), "the run is too short to be interrupted"
            subprocess.run(
                ["sbatch", "--wait", "-p", "urgent", "-c", "2", "-o", os.devnull, "--wrap=true"], check=True
            )
            ask("scontrol", "update", f"JobId={ask('squeue', '--noheader', '--format=%i')}", "StartTime=now")
            assert watcher.wait(900) == 0
        finally:
            watcher.kill()

    [run] = find_runs(out_dir)
    assert "resuming at step" in (run.folder / "train.log").read_text()
    subprocess.run([*command, f"--out-dir={tmp_path / 'local'}"], check=True, env=environment)
    [unbroken] = find_runs(tmp_path / "local")
    assert_close(*(load_file(each.folder / "model.safetensors") for each in (run, unbroken)), rtol=0, atol=0)
