"""What earlier releases stored still opens. `released/format1` is a run on the heart phantom, as 0.1.0 wrote it."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import uda_nb
from uda_nb.data.readers import read_mask
from uda_nb.evaluation.scores import read_scores, summarise
from uda_nb.training.run import Run, collect

RUN = Run(Path(__file__).parent / "released" / "format1")


@pytest.fixture
def experiment(smoke):
    return smoke(method="oracle", iterations=120, overrides="rate=0.02")


def test_the_model_predicts_its_stored_mask(experiment):
    scan, reference = experiment.test_cases[0].read()
    mask = uda_nb.load_model(RUN.folder, "cpu").predict(scan.crop(experiment.benchmark.region(reference)))
    stored = read_mask(RUN.folder / "masks" / "1001.nii.gz").labels
    assert (mask.onto(scan.grid).labels != stored).sum() < 1e-3 * (stored > 0).sum()


def test_the_run_and_its_scores_open(tmp_path):
    assert RUN.complete and RUN.config["settings"]["steps"] == RUN.log["step"].max() == 120
    scores = read_scores(collect(RUN.folder.parent, tmp_path))
    assert summarise(scores).loc["mean", "dice"] == pytest.approx(0.76285, abs=1e-5)


def test_the_checkpoint_resumes_to_the_stored_model(experiment):
    experiment.folder.mkdir(parents=True)
    shutil.copy(RUN.folder / "checkpoint.safetensors", experiment.folder)
    models = (load_file(run.folder / "model.safetensors") for run in (experiment.run(), RUN))
    assert_close(*models, rtol=0, atol=0)
