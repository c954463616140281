"""Killed processes, full disks, rival processes and diverging losses lose nothing."""

import errno
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from uda_nb.data.readers import read_scan, write_nifti
from uda_nb.errors import UserError
from uda_nb.training import loop
from uda_nb.training.loop import Loop, take_step
from uda_nb.training.run import find_runs

HERE = Path(__file__).parent


def weights(out_dir):
    [run] = find_runs(out_dir)
    return load_file(run.folder / "model.safetensors")


@pytest.mark.parametrize("method", ["semantic_consistency", "self_training"])
def test_kill_9_at_random_moments_changes_no_weight(official_data, tmp_path, method):
    train = [
        "train",
        "--dataset",
        "mmwhs",
        "--preset",
        "smoke",
        "--method",
        method,
        "--data-dir",
        official_data,
    ]
    train += ["--overrides", "rounds=2"] * (method == "self_training")
    log = subprocess.check_output([sys.executable, HERE / "kill_often.py", tmp_path, *train], text=True)
    killed = {line.removeprefix("killed in ") for line in log.splitlines() if line.startswith("killed in ")}
    [run], [unbroken] = find_runs(tmp_path / "killed"), find_runs(tmp_path / "unbroken")
    assert killed == {"preparing", "checkpointing", "sharing", "scoring", *run.summary["stage_seconds"]}
    assert_close(weights(tmp_path / "killed"), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert run.log.equals(unbroken.log) and run.scores["dice"].equals(unbroken.scores["dice"])
    assert not [path for path in (tmp_path / "killed").rglob(".*") if not path.name.endswith(".lock")]


@contextmanager
def full_disk(path):
    """The kernel refuses to let any file grow to half the size of `path`."""
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@contextmanager
def unwritable_folder(path):
    if os.geteuid():
        path.parent.chmod(0o555)
        try:
            yield
        finally:
            path.parent.chmod(0o755)
    else:  # permissions do not bind root, so the refusal is staged

        def refuse(self, content):
            raise PermissionError(errno.EACCES, "Permission denied", str(self))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Path, "write_bytes", refuse)
            yield


def stop_at(step, monkeypatch, experiment):
    """Train `step` steps, with a checkpoint after each."""

    def until(method, stage, index):
        if index == step:
            raise KeyboardInterrupt
        return take_step(method, stage, index)

    monkeypatch.setattr(Loop, "checkpoint_seconds", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "take_step", until)
        experiment.run()
    return experiment.loop.checkpoint


@pytest.mark.parametrize("trouble", [full_disk, unwritable_folder])
def test_a_failed_write_leaves_the_last_checkpoint_whole(smoke, monkeypatch, capsys, trouble):
    checkpoint = stop_at(3, monkeypatch, smoke(method="source_only"))
    before, training = checkpoint.read_bytes(), smoke(method="source_only").loop
    with pytest.raises(OSError, match=r"/checkpoint\.safetensors"), trouble(checkpoint):
        training.run()
    assert checkpoint.read_bytes() == before and not list(checkpoint.parent.glob(".*.*"))
    assert smoke(method="source_only").loop.position.step == 3
    assert smoke(method="source_only").run().complete


def test_a_loss_that_is_not_finite_is_named_and_the_checkpoint_kept(smoke, monkeypatch):
    checkpoint = stop_at(3, monkeypatch, smoke(overrides="source_steps=0"))
    before, experiment = checkpoint.read_bytes(), smoke(overrides="source_steps=0")
    method = experiment.loop.method
    sound = method.translation_losses
    monkeypatch.setattr(
        method,
        "translation_losses",
        lambda images: (terms := sound(images)) | {"reconstruction": terms["reconstruction"] * torch.nan},
    )
    with pytest.raises(UserError, match="'reconstruction' is not finite at step 4 of adaptation"):
        experiment.run()
    assert checkpoint.read_bytes() == before


def test_rival_processes_share_a_cache_and_a_run_folder(official_data, tmp_path):
    def start(out_dir, method):
        words = ["--dataset", "mmwhs", "--preset", "smoke", "--data-dir", official_data, "--method", method]
        command = [Path(sys.executable).with_name("uda-nb"), "train", *words, "--out-dir", tmp_path / out_dir]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    processes = [
        start("shared", "biuda"),
        start("shared", "biuda"),
        start("shared", "drpl"),
        start("alone", "biuda"),
    ]
    said = [process.communicate()[0] for process in processes]
    for process, text in zip(processes, said):
        assert process.returncode == 0 or "another process is training this run" in text, text
    assert sum("Finished in" in text for text in said[:2]) == 1
    assert sum("taken from an earlier run" in text for text in said[:3]) == 1
    assert_close(
        weights(tmp_path / "shared/mmwhs/forward/biuda"), weights(tmp_path / "alone"), rtol=0, atol=0
    )


def test_a_changed_file_refreshes_the_cache(smoke, own_hearts, monkeypatch):
    monkeypatch.setattr("uda_nb.files.remembered_digest.__defaults__", (0,))
    scan = read_scan(path := own_hearts / "mmwhs/ct_train/ct_train_1005_image.nii.gz")
    path.unlink()
    write_nifti(path := path.with_suffix(""), scan.voxels[0], scan.grid)
    before, stat = smoke(dataset="mmwhs", data_dir=own_hearts).prepared["target"], path.stat()
    write_nifti(copy := own_hearts / "copy.nii", scan.voxels[0] + 100, scan.grid)
    path.write_bytes(copy.read_bytes())  # in place, at the same size, and then with the old date
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = smoke(dataset="mmwhs", data_dir=own_hearts).prepared["target"]
    assert before[1] == after[1] and np.mean(after[0].images) > np.mean(before[0].images) + 0.05
