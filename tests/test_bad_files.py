"""Damaged files get one clear message, and unusual but sound files just work."""

import gzip
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pydicom.uid import RLELossless
from safetensors.torch import save_file
from scipy.spatial.transform import Rotation

import uda_nb
from uda_nb import cli
from uda_nb.data.dicom import write_slices
from uda_nb.data.readers import read_mask, read_scan, write_nifti
from uda_nb.data.scan import Grid, Scan
from uda_nb.evaluation.metrics import dice

MODEL = Path(__file__).parent / "released" / "format1" / "model.safetensors"


@pytest.fixture(scope="module")
def scan(official_data):
    return read_scan(official_data / "mmwhs/ct_train/ct_train_1001_image.nii.gz")


@pytest.fixture(scope="module")
def model():
    return uda_nb.load_model(MODEL, "cpu")


@pytest.fixture
def refusal(monkeypatch):
    """Runs a command that must fail, and returns what it says. Any other exception fails the test."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["uda-nb", *map(str, words)])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        assert isinstance(caught.value.code, str) and caught.value.code.startswith("Error: ")
        return caught.value.code

    return run


def as_dicom(scan, folder, series="a", **tags):
    paths = [folder / f"{series}{index}.dcm" for index in range(scan.grid.shape[2])]
    write_slices(
        Scan(scan.voxels + 2000, scan.grid), paths, series, RescaleIntercept=-2000, RescaleSlope=1, **tags
    )
    return paths


def flip_a_bit(content):
    # Stored blocks unzip whatever they hold, so only the checksum can tell.
    changed = bytearray(gzip.compress(gzip.decompress(content), 0))
    changed[2000] ^= 1
    return changed


DAMAGE = {
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "text": lambda content: b"patient,age\n" * 100,
    "zipped text": lambda content: gzip.compress(b"patient,age\n" * 100),
    "one bit": flip_a_bit,
}


@pytest.mark.parametrize(
    ("ending", "damage"),
    [(".nii.gz", name) for name in DAMAGE]
    + [(ending, name) for ending in [".nii", ".nrrd", ".mha"] for name in ["truncated", "empty", "text"]],
)
def test_damaged_scans(scan, tmp_path, refusal, ending, damage):
    write_nifti(tmp_path / "good.nii", scan.voxels[0], scan.grid)
    SimpleITK.WriteImage(SimpleITK.ReadImage(tmp_path / "good.nii"), path := tmp_path / f"bad{ending}")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert f"{path}: cannot be read as a scan" in refusal("predict", MODEL, path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda values: values * np.nan, "is blank"),
        (lambda values: values * 0 + 7, "is blank"),
        (lambda values: np.stack([values, values], -1), "has 2 channels; expected 1"),
        (lambda values: values[..., 0], "expected three axes"),
        (lambda values: values.astype(np.complex64), "expected real numbers"),
        (lambda values: values - 9000, "shows no tissue"),
    ],
)
def test_scans_with_the_wrong_content(scan, tmp_path, refusal, change, cause):
    write_nifti(path := tmp_path / "odd.nii", change(scan.voxels[0]), scan.grid)
    assert re.search(f"odd.nii: .*{cause}", refusal("predict", MODEL, path, tmp_path / "out"))


def test_faulty_dicom_folders(scan, tmp_path, refusal):
    as_dicom(scan, tmp_path / "in/gap")[5].unlink()
    for series in "ab":
        as_dicom(scan, tmp_path / "in/mixed", series)
    cut = as_dicom(scan, tmp_path / "in/cut")[3]
    cut.write_bytes(cut.read_bytes()[:-2000])
    as_dicom(scan, tmp_path / "in/whole")
    said = refusal("predict", MODEL, tmp_path / "in", tmp_path / "out")
    assert re.search(r"gap/a\d.dcm: .*slice is missing", said)
    assert "mixed: holds 2 DICOM series" in said and f"{cut}: cannot be read" in said
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"whole.nii.gz", "volumes.csv"}


def test_unknown_labels_and_too_few_subjects(own_hearts, out_dir, refusal):
    train = [
        "train",
        "--dataset",
        "mmwhs",
        "--preset",
        "smoke",
        "--data-dir",
        own_hearts,
        "--out-dir",
        out_dir,
    ]
    mask = read_mask(path := own_hearts / "mmwhs/mr_train/mr_train_1005_label.nii.gz")
    write_nifti(path, np.where(mask.labels == 500, 77, mask.labels), mask.grid)
    assert f"{path}: unknown label values [77]" in refusal(*train)
    for path in own_hearts.glob("mmwhs/mr_train/*100[56]*"):
        path.unlink()
    assert "mr_train: too few MR subjects" in refusal(*train)


@pytest.mark.parametrize("kind", ["truncated", "empty", "pickle", "foreign", "checkpoint", "absent"])
def test_damaged_and_foreign_models(tmp_path, refusal, kind):
    path = tmp_path / "model.safetensors"
    if kind in DAMAGE:
        path.write_bytes(DAMAGE[kind](MODEL.read_bytes()))
    elif kind == "checkpoint":
        shutil.copy(MODEL.with_name("checkpoint.safetensors"), path)
    elif kind != "absent":
        (torch.save if kind == "pickle" else save_file)({"weight": torch.ones(1)}, path)
    assert re.search(
        f"{re.escape(str(path))}: .*a uda_nb model", refusal("predict", path, tmp_path, tmp_path / "out")
    )


def test_a_model_whose_weights_have_changed_is_refused(model, tmp_path, refusal):
    model.save(path := tmp_path / "model.safetensors")
    content = bytearray(path.read_bytes())
    content[-5000] ^= 1
    path.write_bytes(content)
    assert f"{path}: is damaged" in refusal("predict", path, tmp_path, tmp_path / "out")


def huge_nifti(folder):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2048, 2048, 2048))
    (folder / "huge.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(1000)))


def huge_nrrd(folder):
    (folder / "huge.nrrd").write_text(
        "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2048 2048 2048\nencoding: raw\n\n000"
    )


def huge_metaimage(folder):
    (folder / "huge.mha").write_text(
        "NDims = 3\nDimSize = 2048 2048 2048\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n000"
    )


def huge_dicom(folder):
    for path in as_dicom(Scan(np.ones((1, 2, 2, 3)), Grid((2, 2, 3), np.eye(4))), folder / "huge"):
        header = pydicom.dcmread(path)
        header.Rows = header.Columns = 60_000
        header.save_as(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
@pytest.mark.parametrize("write", [huge_nifti, huge_nrrd, huge_metaimage, huge_dicom])
def test_a_huge_header_is_refused_within_a_memory_cap(tmp_path, write):
    write(tmp_path)
    capped = ["bash", "-c", 'ulimit -d 1500000 && exec "$@"', "-", Path(sys.executable).with_name("uda-nb")]
    result = subprocess.run([*capped, "score", tmp_path, tmp_path], capture_output=True, text=True)
    assert result.returncode == 1 and re.fullmatch(
        r"Error: .*huge.*over the limit of 1,073,741,824\n", result.stderr
    )


def nifti(scan, values=None, kind=nibabel.Nifti1Image, **options):
    return kind(scan.voxels[0].astype(np.int16) if values is None else values, scan.grid.affine, **options)


def scaled(scan):
    image = nifti(scan, (2 * (scan.voxels[0] + 2000)).astype(np.uint16))
    image.header.set_slope_inter(0.5, -2000)
    return image


def only_qform(scan):
    image = nifti(scan)
    image.set_qform(scan.grid.affine, 1)
    image.set_sform(None, 0)
    return image


def in_metres(scan):
    image = nibabel.Nifti1Image(scan.voxels[0], np.diag([1e-3, 1e-3, 1e-3, 1]) @ scan.grid.affine)
    image.header.set_xyzt_units("meter")
    return image


def with_holes(scan):
    values = scan.voxels[0].copy()
    values[0, 0, :3] = np.nan, np.inf, -np.inf
    return nifti(scan, values)


ORDINARY = {
    "plain.nii": nifti,
    "LOUD.NII.GZ": nifti,
    "Mixed.Nii.Gz": nifti,
    "été à Paris/scan no. 1.nii.gz": nifti,
    "second.nii.gz": lambda scan: nifti(scan, kind=nibabel.Nifti2Image),
    "big-endian.nii": lambda scan: nifti(scan, header=nibabel.Nifti1Header(endianness=">")),
    "scaled.nii.gz": scaled,
    "double.nii": lambda scan: nifti(scan, scan.voxels[0].astype(float)),
    "trailing.nii": lambda scan: nifti(scan, scan.voxels[0, ..., None]),
    "qform.nii": only_qform,
    "metres.nii": in_metres,
    "holes.nii": with_holes,
}


def save(image, path):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(image.to_bytes(), 1) if path.suffix.lower() == ".gz" else image.to_bytes())
    return path


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_nifti_files_give_the_same_mask(scan, model, tmp_path, name):
    expected, mask = model.predict(scan), model.predict(save(ORDINARY[name](scan), tmp_path / name))
    assert expected.labels.any() and mask.grid.matches(scan.grid)
    assert (mask.labels != expected.labels).sum() <= 1e-4 * (expected.labels > 0).sum()


def test_a_file_without_qform_or_sform_is_read_by_its_spacing(scan, model, tmp_path):
    voxels, grid = scan.grid.reorient(scan.voxels, "LAS")  # the convention of Analyze, which NIfTI grew from
    image = nibabel.Nifti1Image(voxels[0], None)
    image.header.set_zooms(grid.spacing)
    assert image.header["qform_code"] == image.header["sform_code"] == 0
    mask = model.predict(save(image, tmp_path / "bare.nii"))
    assert_allclose(mask.grid.spacing, grid.spacing, rtol=1e-6)
    assert_array_equal(mask.labels, model.predict(Scan(voxels, grid)).labels)


def test_an_oblique_scan_keeps_its_grid(scan, model, tmp_path):
    tilt = np.eye(4)
    tilt[:3, :3] = Rotation.from_euler("xz", [8, -6], degrees=True).as_matrix()
    oblique = scan.onto(Grid(scan.grid.shape, tilt @ scan.grid.affine))
    mask = model.predict(save(nifti(oblique), tmp_path / "oblique.nii"))
    assert mask.grid.matches(oblique.grid)
    found, expected = mask.onto(scan.grid).labels > 0, model.predict(scan).labels > 0
    assert dice((found & expected).sum(), (found & ~expected).sum(), (~found & expected).sum()) > 0.8


def test_float_labels_are_whole_numbers(official_data, tmp_path):
    mask = read_mask(official_data / "mmwhs/ct_train/ct_train_1001_label.nii.gz")
    write_nifti(tmp_path / "float.nii", mask.labels.astype(np.float32) - 5e-5, mask.grid)
    assert_array_equal(read_mask(tmp_path / "float.nii").labels, mask.labels)


@pytest.mark.parametrize("compression", ["RLE", "JPEG", "JPEG2000"])
def test_compressed_dicom(scan, tmp_path, compression):
    part = scan.crop(np.s_[:, :, 20:24])
    for path in as_dicom(part, tmp_path / "série 1"):
        size, header = path.stat().st_size, pydicom.dcmread(path)
        if compression == "RLE":
            header.compress(RLELossless, generate_instance_uid=False)
        else:
            SimpleITK.WriteImage(
                SimpleITK.GetImageFromArray(header.pixel_array),
                tmp_path / "coded.dcm",
                True,
                compressor=compression,
            )
            coded = pydicom.dcmread(tmp_path / "coded.dcm")
            header["PixelData"], header.file_meta.TransferSyntaxUID = (
                coded["PixelData"],
                coded.file_meta.TransferSyntaxUID,
            )
        header.save_as(path)
        assert header.file_meta.TransferSyntaxUID.is_compressed and path.stat().st_size != size
    assert_array_equal(read_scan(tmp_path / "série 1").voxels, part.voxels)


def test_no_identifier_reaches_an_output(scan, tmp_path, monkeypatch, capsys):
    as_dicom(scan, tmp_path / "in" / "one", PatientName="Confidential^Name", PatientID="Confidential")
    image = nifti(scan)
    image.header["descrip"] = image.header["db_name"] = b"Confidential"
    save(image, tmp_path / "in" / "two.nii")
    cli.predict(MODEL, tmp_path / "in", tmp_path / "out")
    outputs = [gzip.decompress(path.read_bytes()) for path in tmp_path.glob("out/*.gz")]
    outputs += [(tmp_path / "out/volumes.csv").read_bytes(), capsys.readouterr().out.encode()]
    assert len(outputs) == 4 and not any(b"Confidential" in output for output in outputs)
