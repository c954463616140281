"""Many runs from one command, and the tables and figures drawn from them."""

import shutil
from pathlib import Path

import nbformat
import pandas as pd
import papermill
import pytest
import typer
from typer.testing import CliRunner

import uda_nb
from uda_nb.cli import app
from uda_nb.errors import UserError
from uda_nb.methods.registry import METHODS
from uda_nb.plots.everything import draw_everything
from uda_nb.plots.grids import middle_cases
from uda_nb.plots.results import TITLES, Results
from uda_nb.sweeps import sweep as sweeping
from uda_nb.sweeps.jobs import notebook_path
from uda_nb.sweeps.plans import SWEEPS
from uda_nb.training.run import find_runs

FIGURES = Path(__file__).parents[1] / "figures"
SMALL = {"dataset": "mmwhs-phantom", "fold": "0", "direction": "forward", "preset": "smoke", "device": "cpu"}


def command(*words, **options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return CliRunner().invoke(app, [*map(str, words), *flags])


def test_a_sweep_keeps_notebooks_survives_a_failure_and_skips_what_is_done(out_dir, monkeypatch):
    options = SMALL | {"method": "source_only, drpl, biuda", "out_dir": out_dir, "workers": 2}
    broken = uda_nb.sweep(**options, dry_run=True)["folder"][0]
    broken.mkdir(parents=True)
    (broken / "checkpoint.safetensors").write_text("damaged")

    result = command("sweep", **options)
    assert isinstance(result.exception, UserError)
    assert "1 of 3 runs failed:\n- source_only on" in str(
        result.exception
    ) and "checkpoint.safetensors: cannot be read" in str(result.exception)
    runs = find_runs(out_dir)
    assert {run.config["parameters"]["method"] for run in runs} == {"drpl", "biuda"}
    assert sum("taken from an earlier run" in (run.folder / "train.log").read_text() for run in runs) == 1
    for run in runs:
        cells = nbformat.read(run.folder / "train.ipynb", 4).cells
        assert any(
            "image/png" in output.get("data", {}) for cell in cells for output in cell.get("outputs", [])
        )

    started = []
    monkeypatch.setattr(sweeping, "run_locally", lambda jobs, _: started.extend(jobs) or [])
    assert uda_nb.sweep(**options)["status"].tolist() == ["waiting", "finished", "finished"]
    assert [job.folder for job in started] == [broken]

    # The same runs make a user's own figures, in which the rest is missing.
    uda_nb.train(**SMALL, method="oracle", out_dir=out_dir)
    assert command("figures", out_dir).exit_code == 0
    drawn = out_dir / "figures" / "mmwhs-phantom-smoke"
    assert {"grid.png", "grid.pdf", "drops.png", "structures.tex"} <= {path.name for path in drawn.iterdir()}
    table = (drawn / "structures.md").read_text()
    assert (
        table.startswith("mmwhs-phantom (synthetic), preset smoke (reduced budget), fold 0")
        and "| SIFA | missing |" in table
    )


def test_a_dry_run_trains_nothing_and_missing_scans_are_reported_once(out_dir, tmp_path):
    result = command(
        "sweep",
        "biuda_table3",
        "--dry-run",
        **SMALL | {"dataset": "mmwhs, mmwhs-phantom"},
        out_dir=out_dir,
        data_dir=tmp_path,
    )
    assert result.output.count("waiting") == 6 and "6 to run: about" in result.output
    assert "and 5 more" in str(result.exception) and str(result.exception).count("no MR or CT scans") == 1
    assert not list(out_dir.rglob("*.safetensors"))


def test_the_notebook_takes_the_commands_parameters(out_dir, tmp_path):
    in_command = {option.name for option in typer.main.get_command(app).commands["sweep"].params}
    assert papermill.inspect_notebook(str(notebook_path("sweep"))).keys() == in_command
    parameters = SMALL | {"method": "oracle", "out_dir": str(out_dir), "dry_run": "false"}
    papermill.execute_notebook(notebook_path("sweep"), tmp_path / "out.ipynb", parameters)
    assert len(find_runs(out_dir)) == 1


def test_every_method_has_a_title_and_a_sweep():
    assert {method for grid in SWEEPS.values() for method in grid.method} == TITLES.keys() == METHODS.keys()


def test_the_committed_tables_are_those_of_the_committed_scores(tmp_path):
    shutil.copytree(FIGURES / "results", tmp_path / "results")
    written = [path.relative_to(tmp_path) for path in draw_everything(tmp_path / "results", tmp_path)]
    tables = [path for path in written if path.suffix in (".md", ".tex")]
    assert tables and all((FIGURES / path).exists() for path in written)
    for path in tables:
        assert (FIGURES / path).read_text() == (tmp_path / path).read_text(), "run `make figures`"


@pytest.mark.parametrize(("dice", "expected"), [([9, 1, 5], "c"), ([9, 1, 5, 7], "c"), ([3], "a")])
def test_the_median_case_is_shown(dice, expected):
    scores = pd.DataFrame({"case": list("abcd")[: len(dice)], "dice": dice, "direction": "forward"})
    assert middle_cases(Results("mmas", "compact", scores), "forward", 1) == [expected]
