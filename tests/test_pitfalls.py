"""Mistakes that users of other tools have reported. The rest of them are tested where their subject is.

| Mistake | Test |
|---|---|
| no route from the download to training | `test_papermill_and_the_command_make_the_same_run` |
| another class or channel count | `test_unequal_channels_work_or_are_refused_before_training` |
| target labels choose the weights | `test_target_labels_change_no_weight` |
| identical runs differ | `test_kill_9_at_random_moments_changes_no_weight` |
| hard-coded flips | `test_all_48_axis_orders_and_dicom_give_the_same_mask` |
| label 3 reloads as 2.99995 | `test_float_labels_are_whole_numbers` |
| a mask overlays in one viewer only | `test_written_masks_overlay_in_simpleitk` |
| a missed organ drops out of the mean | `test_a_miss_is_worse_than_any_guess` |
"""

import shutil

import nibabel
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import uda_nb
from uda_nb.data.benchmark import FOLDS, pair_files
from uda_nb.data.dicom import write_slices
from uda_nb.data.folders import read_folder
from uda_nb.data.preprocess import Channel, Preprocessing, prepare
from uda_nb.data.readers import read_scan, write_nifti
from uda_nb.data.scan import Grid, Scan
from uda_nb.errors import UserError
from uda_nb.evaluation.folders import score_folders

GRID = Grid((12, 10, 90), np.diag([1.0, 2.0, 3.0, 1.0]))
LABELS = np.zeros(GRID.shape, np.uint8)
LABELS[2:6, 3:8, 10:40] = 1


def read_pair(folder, labels, grid):
    write_nifti(folder / "image.nii", 100 * LABELS, GRID)
    write_nifti(folder / "label.nii", labels, grid)
    return pair_files([("a", folder / "image.nii")], [("a", folder / "label.nii")], {1: 1})[0].read()


def moved(millimetres):
    affine = GRID.affine.copy()
    affine[:3, 3] += millimetres
    return Grid(GRID.shape, affine)


def test_a_model_file_needs_nothing_beside_it(smoke, tmp_path):
    shutil.copy(smoke(method="source_only").run().folder / "model.safetensors", tmp_path / "alone")
    about = uda_nb.load_model(tmp_path / "alone", "cpu").description
    assert about.preprocessing.channels == (Channel(name="CT", window=(-200, 800)),)
    assert about.preprocessing.pixel_mm == 6 and about.structures[4] == "myocardium"


def test_slice_spacing_and_order_come_from_positions(tmp_path):
    scan = Scan(
        np.arange(48, dtype=np.float32).reshape(1, 3, 4, 4), Grid((3, 4, 4), np.diag([-1.0, -1, 9, 1]))
    )
    write_slices(scan, [tmp_path / f"{name}.dcm" for name in "3140"], "a", SliceThickness=5, InstanceNumber=1)
    assert read_scan(tmp_path).grid.spacing[2] == 9
    assert_array_equal(read_scan(tmp_path).voxels, scan.voxels)


def test_every_subject_is_tested_once_and_never_trained_on_then(smoke):
    stored = [
        smoke(method="source_only", fold=fold, iterations=1).run().config["subjects"] for fold in range(FOLDS)
    ]
    assert all(set(fold["test"]).isdisjoint(fold["target"]) for fold in stored)
    assert sorted(subject for fold in stored for subject in fold["test"]) == sorted(
        stored[0]["test"] + stored[0]["target"]
    )


def test_a_test_subject_who_is_also_among_the_training_scans_is_refused(smoke, own_hearts):
    for kind in ["image", "label"]:
        shutil.copy(
            *(own_hearts / f"mmwhs/ct_train/ct_train_{subject}_{kind}.nii.gz" for subject in (1001, 1006))
        )
    with pytest.raises(UserError, match=r"ct_train_1001_image.* is the same as .*1006"):
        smoke(dataset="mmwhs", data_dir=own_hearts)


def test_a_lost_structure_is_reported(smoke, capsys):
    experiment = smoke(method="source_only")
    with torch.no_grad():
        experiment.loop.method.segmenter.head.bias[:] = torch.tensor([0, 100, 0, 0, 0])
    experiment.loop.shared_dir = None
    assert [warning.split(" has ")[0] for warning in experiment.run().summary["warnings"]] == list(
        experiment.benchmark.structures[1:]
    )
    assert "Warning: myocardium has collapsed" in capsys.readouterr().out


def test_kidneys_never_swap_sides(smoke):
    source = smoke(dataset="mmas-phantom", method="source_only").loop.method.task.source
    torch.manual_seed(0)
    _, _, columns = torch.nonzero(source.draw(200).labels == 2, as_tuple=True)
    assert len(columns) > 100 and (columns < 16).float().mean() > 0.98


def test_a_tiny_difference_in_origin_is_no_difference(tmp_path):
    assert_array_equal(read_pair(tmp_path, LABELS, moved(0.0003))[1].labels, LABELS)


def test_image_and_labels_end_on_one_grid(tmp_path):
    scan, mask = read_pair(
        tmp_path, np.pad(LABELS, [(0, 0), (0, 0), (0, 1)]), Grid((12, 10, 91), GRID.affine)
    )
    images, placement = prepare(
        scan, Preprocessing(channels=(Channel(name="MR"),), pixel_mm=1.3, slice_mm=3.7, canvas=(16, 16))
    )
    labels = placement.labels(mask)
    assert labels.any() and ((images[:, 0] > 0) != labels).sum() <= 0.01 * labels.sum()


def test_a_transposed_mask_is_aligned_and_a_distant_one_refused(tmp_path):
    assert_array_equal(read_pair(tmp_path, *GRID.reorient(LABELS, "SLA"))[1].labels, LABELS)
    with pytest.raises(UserError, match=r"label\.nii: the mask lies outside its image"):
        read_pair(tmp_path, LABELS, moved(500))


def test_masks_are_written_as_plain_integers_with_agreeing_forms(tmp_path):
    write_nifti(tmp_path / "mask.nii.gz", LABELS, moved(7))
    image = nibabel.load(tmp_path / "mask.nii.gz")
    assert image.get_data_dtype() == np.uint8 and (image.dataobj.slope, image.dataobj.inter) == (1, 0)
    assert_allclose(image.get_qform(), image.get_sform())


def test_the_scorer_takes_any_counts_and_measures_in_millimetres(tmp_path):
    for case in range(7):
        truth = np.zeros(GRID.shape, np.uint8)
        truth[5, 5, 0:90:10] = np.arange(1, 10)
        write_nifti(tmp_path / f"true/{case}.nii", truth, GRID)
        write_nifti(tmp_path / f"guess/{case}.nii", np.roll(truth, 2, 2), GRID)
    scores = score_folders(tmp_path / "guess", tmp_path / "true")
    assert len(scores) == 7 * 9 and (scores[["assd_mm", "hd95_mm"]] == 2 * 3).all(axis=None)


def test_hidden_files_are_passed_over(tmp_path):
    write_nifti(tmp_path / "scan.nii.gz", LABELS, GRID)
    for name in ["._scan.nii.gz", ".DS_Store", "__MACOSX/._scan.nii.gz"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    assert [item.name for item in read_folder(tmp_path).items] == ["scan"]
