"""The prostate readers, on phantoms and on real ProstateX patients."""

import shutil

import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from uda_nb.data.dicom import write_slices
from uda_nb.data.prostate import PROSTATE, VERDICT_B_VALUES, read_verdict
from uda_nb.data.prostatex import find_prostatex, read_nifti_patient
from uda_nb.data.readers import read_mask, write_nifti
from uda_nb.data.scan import Grid, Scan
from uda_nb.errors import UserError
from uda_nb.files import visible_files

GRID = Grid((4, 4, 3), np.diag([-2.0, -2, 3, 1]))
B_VALUES = np.repeat([0, *VERDICT_B_VALUES], 3)
VOLUMES = np.random.default_rng(0).integers(1, 999, (*GRID.shape, len(B_VALUES)), np.int16)


def write_verdict(folder, order, text=lambda words: " ".join(words)):
    write_nifti(folder / "a.nii", VOLUMES[..., order], GRID)
    (folder / "a.bval").write_text(text(map(str, B_VALUES[order])), encoding="utf-8")
    return folder / "a.nii", folder / "a.bval"


@given(order=st.permutations(range(len(B_VALUES))))
def test_verdict_channels_do_not_depend_on_the_files_order(tmp_path_factory, order):
    folder = tmp_path_factory.mktemp("verdict")
    expected = read_verdict(*write_verdict(folder, np.arange(len(B_VALUES)))).voxels
    assert_array_equal(read_verdict(*write_verdict(folder, order)).voxels, expected)
    assert_array_equal(expected[3:6].sum(0), VOLUMES[..., B_VALUES == 500].sum(3))


@pytest.mark.parametrize("separator", ["\t", "\r\n", ", ", ";", "\n\n"])
def test_bval_files_as_people_save_them(tmp_path, separator):
    order = np.arange(len(B_VALUES))
    expected = read_verdict(*write_verdict(tmp_path, order)).voxels
    files = write_verdict(
        tmp_path, order, lambda words: "\ufeff# b-values\n" + separator.join(words) + separator
    )
    assert_array_equal(read_verdict(*files).voxels, expected)


def test_another_protocol_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.bval: expected three volumes.*2 at 3000"):
        read_verdict(*write_verdict(tmp_path, np.arange(len(B_VALUES) - 1)))


def write_series(folder, number, images, kind="TRACEW"):
    for b_value, value in images.items():
        scan = Scan(np.full((1, *GRID.shape), value, np.float32), GRID)
        paths = [folder / "ProstateX-0007" / str(number) / f"{b_value}-{index}.dcm" for index in range(3)]
        tags = {"SeriesDescription": "ep2d_diff_tra", "ImageType": ["DERIVED", "PRIMARY", kind]}
        write_slices(scan, paths, str(number), SeriesNumber=number, DiffusionBValue=float(b_value), **tags)


@pytest.mark.parametrize(("computed_at", "expected"), [(1400, 77), (1000, 4000 * np.exp(-1.4))])
def test_the_scanners_high_b_image_is_used_only_at_1400(tmp_path, computed_at, expected):
    write_series(tmp_path, 3, {50: 9, 400: 8, 800: 7})  # repeated below
    write_series(tmp_path, 6, {b_value: 4000 * np.exp(-b_value / 1000) for b_value in (50, 400, 800)})
    write_series(tmp_path, 7, {800: 1010}, kind="ADC")
    write_series(tmp_path, 8, {computed_at: 77})
    write_nifti(tmp_path / "lesions" / "ProstateX-0007.nii.gz", np.ones(GRID.shape, np.uint8), GRID)
    [case] = find_prostatex(visible_files(tmp_path))
    assert_allclose(case.read()[0].voxels[:, 0, 0, 0], [3805, 2681, 1797, expected, 1010], rtol=2e-3)


@pytest.fixture
def patients(real_data):
    folder = real_data("prostatex")
    return folder, {case.subject: case for case in find_prostatex(visible_files(folder))}


@pytest.mark.real
def test_real_dicom_and_nifti_agree(patients):
    folder, cases = patients
    assert len(cases) == 5 and cases["ProstateX-0000"].files[0].suffix == ".dcm"
    from_dicom, _ = cases["ProstateX-0000"].read()
    from_nifti = read_nifti_patient(visible_files(folder / "nifti" / "ProstateX-0000"))
    voxels, grid = from_nifti.grid.reorient(from_nifti.voxels, from_dicom.grid.axes)
    assert_array_equal(voxels[:4], from_dicom.voxels[:4])
    assert_allclose(grid.affine[:, :3], from_dicom.grid.affine[:, :3], atol=1e-3)
    assert_allclose(
        grid.affine[:, 3], from_dicom.grid.affine[:, 3], atol=0.501
    )  # the copy's origin is 0.5 mm off
    gland = read_mask(folder / "zones" / "ProstateX-0000.nii.gz").onto(from_dicom.grid).labels > 0
    fitted, scanners = voxels[4][gland], from_dicom.voxels[4][gland]
    assert np.median(np.abs(fitted - scanners)) < 0.04 * np.median(scanners)

    [series] = (folder / "dicom").glob("ProstateX-0000/*/*ADC*")
    image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)))
    assert_allclose(from_dicom.grid.affine[:3, 3] * [-1, -1, 1], image.GetOrigin(), atol=1e-3)
    assert_array_equal(from_dicom.voxels[4].T, SimpleITK.GetArrayFromImage(image))


@pytest.mark.real
@pytest.mark.parametrize(
    ("patient", "adc"), [("ProstateX-0000", [1075, 1707, 1307]), ("ProstateX-0002", [915, 1890, 1410])]
)
def test_real_adc_of_lesion_and_zones(patients, patient, adc):
    folder, cases = patients
    scan, lesions = cases[patient].read()
    zones = read_mask(folder / "zones" / f"{patient}.nii.gz").onto(scan.grid).labels
    regions = [lesions.labels == 1, zones == 1, zones == 2]
    assert_allclose([np.median(scan.voxels[4][region]) for region in regions], adc, rtol=0.06)


@pytest.mark.real
def test_the_central_region_holds_every_real_gland(patients):
    folder, cases = patients
    for patient, case in cases.items():
        scan, lesions = case.read()
        gland = read_mask(folder / "zones" / f"{patient}.nii.gz").onto(scan.grid).labels > 0
        assert gland[PROSTATE.region(lesions)].sum() == gland.sum() > 0


@pytest.mark.real
def test_a_missing_slice_of_one_b_value_is_refused(patients, tmp_path):
    folder, cases = patients
    for name in ["dicom", "lesions"]:
        shutil.copytree(folder / name, tmp_path / name, copy_function=shutil.copyfile)
    victim = tmp_path / cases["ProstateX-0000"].files[0].relative_to(folder)
    victim.parent.chmod(0o700)
    victim.unlink()
    with pytest.raises(UserError, match="missing"):
        find_prostatex(visible_files(tmp_path))[0].read()
