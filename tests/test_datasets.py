"""The official layouts are read as they unpack."""

import shutil
from itertools import permutations, product

import numpy as np
import pytest
import SimpleITK
from nibabel.affines import apply_affine
from numpy.testing import assert_allclose, assert_array_equal

from uda_nb.data.abdomen_phantom import write_abdomens
from uda_nb.data.benchmark import FOLDS, assign_folds, split
from uda_nb.data.datasets import find_cases
from uda_nb.data.mmas import MMAS, find_chaos
from uda_nb.data.mmwhs import MMWHS
from uda_nb.data.preprocess import Preprocessing, prepare
from uda_nb.data.readers import read_mask, read_scan, write_nifti
from uda_nb.data.scan import Mask, Scan
from uda_nb.errors import UserError
from uda_nb.files import digest_files, visible_files

ALL_AXES = ["".join(axes) for lines in permutations(["LR", "AP", "SI"]) for axes in product(*lines)]


def centre(mask, label):
    return apply_affine(mask.grid.affine, np.argwhere(mask.labels == label).mean(0))


def test_stray_421_is_left_atrium(official_data, tmp_path):
    case = find_cases(MMWHS, official_data, tmp_path)[0][0]
    raw = read_mask(case.files[1]).labels
    assert (raw == 421).any()
    assert_array_equal(case.read()[1].labels == 2, np.isin(raw, [420, 421]))


def test_every_axis_order_gives_the_same_slices_and_mask(official_data, tmp_path):
    scan, mask = find_cases(MMWHS, official_data, tmp_path)[0][0].read()
    settings = Preprocessing(
        channels=MMWHS.domains[0].channels, plane="coronal", pixel_mm=5, slice_mm=6, canvas=(32, 48)
    )
    results = []
    for axes in ALL_AXES:
        turned = Mask(*mask.grid.reorient(mask.labels, axes))
        images, placement = prepare(
            Scan(*scan.grid.reorient(scan.voxels, axes)).crop(MMWHS.region(turned)), settings
        )
        labels = placement.labels(turned)
        back = placement.mask(np.eye(5, dtype=np.float32)[:, labels]).onto(mask.grid).labels
        results.append((images, labels, back))
    assert len(results) == 48 and (results[0][2] == mask.labels)[mask.labels > 0].mean() > 0.85
    for result in results[1:]:
        for found, expected in zip(result, results[0]):
            assert_array_equal(found, expected)


def test_chaos_dicom_agrees_with_simpleitk_and_with_nifti(official_data, tmp_path):
    case = find_cases(MMAS, official_data, tmp_path)[0][0]
    scan, mask = case.read()
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(case.files[0].parent))
    SimpleITK.WriteImage(SimpleITK.ReadImage(files), tmp_path / "image_1.nii.gz")
    write_nifti(tmp_path / "label_1.nii.gz", *mask.grid.reorient(mask.labels, "SAR"))
    other_scan, other_mask = find_chaos(visible_files(tmp_path))[0].read()
    assert other_scan.grid.matches(scan.grid)
    assert_array_equal(other_scan.voxels, scan.voxels)
    assert_array_equal(other_mask.labels, mask.labels)
    assert scan.voxels[0][mask.labels == 4].mean() > 1.5 * scan.voxels[0][mask.labels == 1].mean()


@pytest.mark.parametrize(
    ("pattern", "message"), [("*00001.dcm", "DICOM slice is missing"), ("*00007.png", "has no mask")]
)
def test_incomplete_chaos_subject_is_refused(official_data, tmp_path, pattern, message):
    shutil.copytree(official_data / "mmas/Train_Sets/MR/1", tmp_path / "MR/1")
    next(tmp_path.rglob(pattern)).unlink()
    with pytest.raises(UserError, match=message):
        find_chaos(visible_files(tmp_path))[0].read()


def test_phantoms_are_seeded_and_subjects_differ(tmp_path):
    for name in "ab":
        write_abdomens(tmp_path / name, subjects=2)
    assert digest_files(visible_files(tmp_path / "a")) == digest_files(visible_files(tmp_path / "b"))
    first, second = (read_mask(path).labels == 1 for path in sorted((tmp_path / "a").rglob("label0*")))
    assert 0 < (first & second).sum() / (first | second).sum() < 0.8


def test_the_official_folds_never_change():
    def members(domain):
        fold_of = assign_folds(domain.subjects, domain.subjects)
        return [" ".join(subject for subject in fold_of if fold_of[subject] == fold) for fold in range(FOLDS)]

    chaos, btcv = MMAS.domains
    assert members(chaos) == ["1 2 3 5", "8 10 13 15", "19 20 21 22", "31 32 33 34", "36 37 38 39"]
    assert members(btcv) == [
        "1 2 3 4 5 6",
        "7 8 9 10 21 22",
        "23 24 25 26 27 28",
        "29 30 31 32 33 34",
        "35 36 37 38 39 40",
    ]
    assert members(MMWHS.domains[0])[::4] == ["1001 1002 1003 1004", "1017 1018 1019 1020"]


def test_too_few_subjects_for_a_fold(official_data, tmp_path):
    cases = find_cases(MMWHS, official_data, tmp_path)[0]
    with pytest.raises(UserError, match="too few MR subjects: fold 3"):
        split(cases, MMWHS.domains[0], 3)
    assert [len(part) for part in split(cases, MMWHS.domains[0], "all")] == [6, 0]


def test_written_masks_overlay_in_simpleitk(official_data, tmp_path):
    path = official_data / "mmwhs/mr_train/mr_train_1001_image.nii.gz"
    scan = read_scan(path)
    write_nifti(tmp_path / "mask.nii.gz", np.ones(scan.grid.shape, np.uint8), scan.grid)
    image, mask = SimpleITK.ReadImage(path), SimpleITK.ReadImage(tmp_path / "mask.nii.gz")
    for getter in ["GetOrigin", "GetSpacing", "GetDirection"]:
        assert_allclose(getattr(mask, getter)(), getattr(image, getter)(), atol=1e-4)
    assert_allclose(mask.GetOrigin(), scan.grid.affine[:3, 3] * [-1, -1, 1], atol=1e-4)


@pytest.mark.real
def test_real_abdomens_have_their_organs_on_the_right_sides(real_data, tmp_path):
    for domain, cases in zip(MMAS.domains, find_cases(MMAS, real_data("mmas").parent, tmp_path)):
        tested = [case.subject for fold in range(FOLDS) for case in split(cases, domain, fold)[1]]
        assert sorted(tested) == sorted(case.subject for case in cases)
        for case in cases[::4]:
            _, mask = case.read()
            liver, right_kidney, left_kidney, spleen = (centre(mask, label) for label in (1, 2, 3, 4))
            assert min(liver[0], right_kidney[0]) > max(left_kidney[0], spleen[0])
            assert liver[1] > right_kidney[1] and liver[2] > right_kidney[2]
            assert 800 < (mask.labels == 1).sum() * mask.grid.voxel_ml < 3600
