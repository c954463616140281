"""Run folders, and the three ways to start a run."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import nbformat
import pytest
import typer

from uda_nb import cli
from uda_nb.data.readers import read_mask, read_scan, write_nifti
from uda_nb.demo import demo
from uda_nb.errors import UserError
from uda_nb.evaluation.scores import read_scores
from uda_nb.training import loop
from uda_nb.training.config import Config
from uda_nb.training.run import collect, find_runs

TOOLS = Path(sys.executable).parent
NOTEBOOK = Path(__file__).parents[1] / "nbs" / "train.ipynb"
COLUMNS = ["dataset", "method", "direction", "fold", "preset", "seed", "case", "structure"]
COLUMNS += ["dice", "assd_mm", "hd95_mm", "tp", "fp", "fn"]


def papermill(folder, **parameters):
    flags = [str(word) for item in parameters.items() for word in ("-p", *item)]
    return [TOOLS / "papermill", NOTEBOOK, folder / "out.ipynb", *flags]


def in_terminal(command):
    """Return a command's exit status and all that it showed on its terminal."""
    controller, terminal = pty.openpty()
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    as_a_user = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    process = subprocess.Popen([sys.executable, "-c", login, *command], stdin=terminal, env=as_a_user)
    os.close(terminal)
    shown = b""
    with suppress(OSError), os.fdopen(controller, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    return process.wait(), shown.decode()


def test_a_run_folder_holds_everything(smoke):
    experiment = smoke(fold=2, direction="backward")
    run = experiment.run()
    names = {path.name for path in run.folder.iterdir()} - {".lock"}
    files = "config.json checkpoint.safetensors log.csv model.safetensors masks scores.csv summary.json"
    assert names == set(files.split())
    assert set(COLUMNS) <= set(run.scores.columns) and set(run.scores["case"]) == {"1003"}
    config = run.config
    assert config["settings"] == experiment.settings.model_dump(mode="json")
    assert config["subjects"]["source"] == config["subjects"]["target"] == ["1001", "1002", "1004", "1005"]
    assert {"versions", "commit", "data_fingerprint"} <= config.keys()
    assert str(run.folder.parents[3]) not in json.dumps(config)
    scan, _ = experiment.test_cases[0].read()
    assert read_mask(run.folder / "masks" / "1003.nii.gz").grid.matches(scan.grid)


def test_a_complete_run_is_not_trained_again(smoke, monkeypatch):
    first = smoke().run()
    stamps = {path: path.stat().st_mtime_ns for path in first.folder.rglob("*")}
    monkeypatch.setattr(loop, "take_step", None)
    assert smoke().run() == first
    assert stamps == {path: path.stat().st_mtime_ns for path in first.folder.rglob("*")}


def test_any_change_gets_its_own_folder(smoke, own_hearts):
    changes = [{}, {"seed": 1}, {"iterations": 7}, {"overrides": "rate=0.1"}, {"fold": 1}, {"method": "drpl"}]
    folders = [smoke(dataset="mmwhs", data_dir=own_hearts, **change).folder for change in changes]
    scan = read_scan(path := own_hearts / "mmwhs/ct_train/ct_train_1005_image.nii.gz")
    write_nifti(path, scan.voxels[0] + 1, scan.grid)
    folders.append(smoke(dataset="mmwhs", data_dir=own_hearts).folder)
    assert len(set(folders)) == len(folders)


def test_the_oracle_is_the_other_directions_source_model(smoke, monkeypatch):
    source_only = smoke(method="source_only", direction="backward").run()
    monkeypatch.setattr(loop, "take_step", None)
    oracle = smoke(method="oracle").run()
    assert oracle.summary["stage_seconds"] == source_only.summary["stage_seconds"]
    with pytest.raises(TypeError):  # another rate is another stage
        smoke(method="oracle", overrides="rate=0.1").run()


def test_fold_all_trains_on_everyone_and_scores_nobody(smoke):
    run = smoke(method="source_only", fold="all").run()
    assert len(run.config["subjects"]["source"]) == 5 and run.complete and not run.scored


def test_collect_keeps_runs_apart(smoke, out_dir, tmp_path):
    for change in [{}, {"iterations": 2}]:
        smoke(method="source_only", **change).run()
    assert set(read_scores(collect(out_dir, tmp_path / "results"))["steps"]) == {2, 6}


def test_missing_data_says_how_to_get_it(smoke, tmp_path):
    with pytest.raises(UserError, match=r"(?s)zenodo.*synapse.*mmas-phantom"):
        smoke(dataset="mmas", data_dir=tmp_path)


def test_notebook_command_and_config_have_the_same_parameters():
    [cell] = [
        cell for cell in nbformat.read(NOTEBOOK, 4).cells if "parameters" in cell.metadata.get("tags", [])
    ]
    in_notebook = {}
    exec(cell.source, {"Optional": __import__("typing").Optional}, in_notebook)
    del in_notebook["__annotations__"]
    in_command = {
        option.name: option.default for option in typer.main.get_command(cli.app).commands["train"].params
    }
    for defaults in (in_notebook, in_command):
        assert defaults.keys() == Config.model_fields.keys()
        assert Config(**defaults) == Config()


def test_papermill_and_the_command_make_the_same_run(official_data, out_dir, tmp_path):
    parameters = {"dataset": "mmwhs", "preset": "smoke", "data_dir": official_data, "out_dir": out_dir}
    status, shown = in_terminal(papermill(tmp_path, **parameters, overrides="mirror=false"))
    assert status == 0, shown
    assert "adaptation 6/6" in shown
    outputs = [
        output
        for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells
        for output in cell.get("outputs", [])
    ]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
    [run] = find_runs(out_dir)
    assert run.config["settings"]["mirror"] is False

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in parameters.items()]
    printed = subprocess.check_output(
        [TOOLS / "uda-nb", "train", *flags, "--overrides", "mirror=false"], text=True
    )
    assert "already complete" in printed and str(run.folder) in printed


def test_a_misspelt_notebook_parameter_fails(tmp_path):
    result = subprocess.run(papermill(tmp_path, datset="mmas"), capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1 and "Did you mean 'dataset'?" in result.stderr


def test_the_command_reports_errors_without_a_traceback(tmp_path):
    command = [TOOLS / "uda-nb", "train", "--dataset", "mmwhs", "--data-dir", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "zmiclab" in result.stderr and "mmwhs-phantom" in result.stderr


def test_importing_loads_neither_torch_nor_jupyter():
    code = "import sys, uda_nb, uda_nb.cli; print({'torch', 'nbdev', 'IPython'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_demo_prints_scores_and_draws(out_dir, capsys):
    picture = demo(out_dir, steps=2)
    assert picture.read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert "source only" in printed and "adapted" in printed and "synthetic" in printed
