"""From users' folders to masks, scores and a report."""

import json
import shutil
from pathlib import Path

import numpy as np
import papermill
import pydicom
import pytest
import SimpleITK
import torch
from numpy.testing import assert_array_equal
from test_datasets import ALL_AXES
from typer.testing import CliRunner

import uda_nb
from uda_nb.cli import app
from uda_nb.data.dicom import write_slices
from uda_nb.data.readers import read_mask, read_scan, write_nifti
from uda_nb.data.scan import Scan
from uda_nb.errors import UserError
from uda_nb.evaluation.folders import predict_folder, score_folders
from uda_nb.files import build_once
from uda_nb.own_data import plan

SMOKE = {"preset": "smoke", "device": "cpu"}
HEART_CODES = {205, 420, 421, 500, 550, 600, 820, 850}


def write_folders(official_data, folder):
    """Three labelled MR hearts and two unlabelled CT hearts, with their own label codes."""
    for subject in [1001, 1002, 1003]:
        for kind in ["image", "label"]:
            (folder / "source" / f"{kind}s").mkdir(parents=True, exist_ok=True)
            given = official_data / f"mmwhs/mr_train/mr_train_{subject}_{kind}.nii.gz"
            shutil.copy(given, folder / "source" / f"{kind}s" / f"héart {subject}.NII.GZ")
    (folder / "target").mkdir()
    for subject, name in [(1001, "a.nii.gz"), (1002, "=b&c.nrrd")]:
        image = SimpleITK.ReadImage(official_data / f"mmwhs/ct_train/ct_train_{subject}_image.nii.gz")
        SimpleITK.WriteImage(image, folder / "target" / name)
    return folder / "source", folder / "target"


@pytest.fixture
def folders(official_data, tmp_path):
    return write_folders(official_data, tmp_path / "own")


@pytest.fixture(scope="module")
def trained(official_data, common_dir):
    """A folder with a source, a target, and a run that has learned enough to predict something."""

    def build(folder):
        overrides = {"source_steps": 80, "rate": 0.02, "rounds": 1}
        uda_nb.adapt(
            *write_folders(official_data, folder), **SMOKE, out_dir=folder / "runs", overrides=overrides
        )

    folder = build_once(common_dir / "adapted", build)
    return folder, next(folder.rglob("model.safetensors"))


def command(*words):
    return CliRunner().invoke(app, [str(word) for word in words])


def test_adapt_leaves_masks_in_the_users_codes_and_a_report(trained):
    folder, model = trained
    for name in ["a.nii.gz", "=b&c.nrrd"]:
        mask = read_mask(model.parent / "masks" / name.replace(".nrrd", ".nii.gz"))
        assert mask.grid.matches(read_scan(folder / "target" / name).grid)
        assert set() < set(mask.counts()) <= HEART_CODES
    page = (model.parent / "report.html").read_text()
    assert page.count("data:image/jpeg") == 2 and "=b&amp;c" in page and "=b&c" not in page
    assert "\n'=b&c," in (model.parent / "masks" / "volumes.csv").read_text()


def test_all_48_axis_orders_and_dicom_give_the_same_mask(trained, tmp_path):
    folder, path = trained
    model, scan = uda_nb.load_model(path, "cpu"), read_scan(folder / "target" / "a.nii.gz")
    expected = model.predict(scan)
    assert expected.labels.any()
    for axes in ALL_AXES:
        mask = model.predict(Scan(*scan.grid.reorient(scan.voxels, axes)))
        assert mask.grid.axes == axes
        assert_array_equal(mask.onto(scan.grid).labels, expected.labels)
    slices = [tmp_path / "series" / f"{index}" for index in range(scan.grid.shape[2])]
    write_slices(Scan(scan.voxels + 1024, scan.grid), slices, "ct", RescaleIntercept=-1024, RescaleSlope=1)
    assert_array_equal(model.predict(tmp_path / "series").labels, expected.labels)


def test_adapt_takes_dicom_series_in_both_folders_and_notices_a_changed_slice(folders, out_dir):
    source, target = folders
    scans = {}
    for path in [source / "images" / "héart 1001.NII.GZ", target / "a.nii.gz"]:
        scan, series = scans.setdefault(path.name, read_scan(path)), path.with_name(path.name[:-7])
        slices = [series / f"{index}.dcm" for index in range(scan.grid.shape[2])]
        write_slices(
            Scan(scan.voxels + 1024, scan.grid), slices, path.name, RescaleIntercept=-1024, RescaleSlope=1
        )
        path.unlink()
    first = uda_nb.adapt(source, target, **SMOKE, out_dir=out_dir).run.folder
    assert read_mask(first / "masks" / "a.nii.gz").grid.matches(scans["a.nii.gz"].grid)

    edited = pydicom.dcmread(slices[0])
    edited.PixelData = edited.PixelData[::-1]
    edited.save_as(slices[0])
    assert uda_nb.adapt(source, target, **SMOKE, out_dir=out_dir).run.folder != first


def test_predict_finishes_the_good_scans_and_lists_the_bad(trained, folders, tmp_path):
    _, target = folders
    (target / "0 broken.nii.gz").write_bytes((target / "a.nii.gz").read_bytes()[:2000])
    result = command("predict", trained[1], target, tmp_path / "out")
    assert isinstance(result.exception, UserError) and "0 broken.nii.gz" in str(result.exception)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"a.nii.gz", "=b&c.nii.gz", "volumes.csv"}


def test_predict_overwrites_only_its_own_masks(trained, folders):
    (source, target), model = folders, uda_nb.load_model(trained[1], "cpu")
    before = (target / "a.nii.gz").read_bytes()
    (source / "labels" / "a.nii.gz").write_bytes(b"someone's work")
    for scans, out_folder in [(target, target), (target / "a.nii.gz", target), (target, source / "labels")]:
        with pytest.raises(UserError, match="would be overwritten"):
            predict_folder(model, scans, out_folder)
    assert (target / "a.nii.gz").read_bytes() == before

    first, second = (predict_folder(model, target, target / "out")[0] for _ in range(2))
    assert first.equals(second) and set(first["case"]) == {"a", "=b&c"}
    mask = read_mask(target / "out" / "a.nii.gz")
    volume = first.loc[first["case"] == "a", "volume_ml"].sum()
    assert volume == pytest.approx((mask.labels > 0).sum() * mask.grid.spacing.prod() / 1000, rel=1e-4)


def test_check_names_each_problem_and_adapt_refuses(folders, out_dir, tmp_path):
    source, target = folders
    assert command("check", source, target, "--picture", tmp_path / "check.png").exit_code == 0
    assert (tmp_path / "check.png").exists()
    (source / "images" / "héart 1002.NII.GZ").unlink()
    shutil.copy(target / "a.nii.gz", source / "images" / "a CT.nii.gz")
    result = command("check", source, "--picture", tmp_path / "check.png")
    assert result.exit_code == 1
    assert (
        "1002.NII.GZ: matches no scan" in result.output
        and "a CT.nii.gz: is in Hounsfield units" in result.output
    )
    with pytest.raises(UserError, match="Nothing was trained"):
        plan(source, target, **SMOKE, out_dir=out_dir)


def test_target_masks_are_used_unless_refused(folders, official_data, out_dir):
    source, target = folders
    shutil.copy(official_data / "mmwhs/ct_train/ct_train_1001_label.nii.gz", target / "a_seg.nii.gz")
    task = plan(source, target, **SMOKE, out_dir=out_dir).loop.method.task
    assert len(task.labelled_target.slices.spacings) == len(task.unlabelled_target.spacings) == 1
    assert (
        plan(
            source, target, **SMOKE, out_dir=out_dir, use_target_labels="false"
        ).loop.method.task.labelled_target
        is None
    )


def test_unequal_channels_choose_a_method_that_takes_them(folders, out_dir, tmp_path, capsys):
    source, target = folders
    raw = tmp_path / "Dataset001_Heart"
    for number, image in enumerate(sorted((source / "images").iterdir())):
        scan, mask = read_scan(image), read_mask(source / "labels" / image.name)
        for channel in range(2):
            write_nifti(raw / f"imagesTr/case_{number}_{channel:04}.nii", scan.voxels[0] + channel, scan.grid)
        write_nifti(raw / f"labelsTr/case_{number}.nii", (mask.labels == 500).astype(np.uint8), mask.grid)
    description = {"channel_names": {"0": "cine", "1": "late"}, "labels": {"background": 0, "ventricle": 1}}
    (raw / "dataset.json").write_text(json.dumps(description))
    adapted = uda_nb.adapt(raw, target, **SMOKE, out_dir=out_dir)
    assert "so the method is semantic_consistency" in capsys.readouterr().out
    assert set(adapted.volumes["structure"]) == {"ventricle"}


def test_score_pairs_by_name_and_refuses_a_gap(folders, tmp_path):
    references = folders[0] / "labels"
    for path in references.iterdir():
        mask = read_mask(path)
        labels = np.where(mask.labels == 820, 0, mask.labels)
        write_nifti(tmp_path / "guesses" / f"{path.name[:-7]}_seg.nii", *mask.grid.reorient(labels, "ILP"))
    assert command("score", tmp_path / "guesses", references, "--out", tmp_path / "scores.csv").exit_code == 0
    assert (tmp_path / "scores.csv").read_text().count("\n") == 1 + 3 * len(HEART_CODES)
    dice = score_folders(tmp_path / "guesses", references).groupby("structure")["dice"].mean()
    assert dice.pop("label 820") == 0 and (dice == 1).all()
    next((tmp_path / "guesses").iterdir()).unlink()
    with pytest.raises(UserError, match="has no prediction for"):
        score_folders(tmp_path / "guesses", references)


def test_a_foreign_model_file_is_refused(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "model.pt")
    with pytest.raises(UserError, match=r"model\.pt: cannot be read as a uda_nb model"):
        uda_nb.load_model(tmp_path / "model.pt")


def test_the_notebook_adapts(folders, out_dir, tmp_path):
    parameters = SMOKE | {"source": str(folders[0]), "target": str(folders[1]), "out_dir": str(out_dir)}
    papermill.execute_notebook(
        Path(__file__).parents[1] / "nbs/adapt.ipynb", tmp_path / "out.ipynb", parameters
    )
    assert len(list(out_dir.glob("own/forward/self_training/*/report.html"))) == 1
