"""The second paper's losses, rows, shared stages and use of labels."""

import pytest
import torch
from torch import nn

from uda_nb.errors import UserError
from uda_nb.methods.munit import Munit, MunitSettings
from uda_nb.methods.registry import METHODS
from uda_nb.training import loop
from uda_nb.training.loop import take_step
from uda_nb.training.run import find_runs
from uda_nb.training.selection import select

PROSTATE = {"dataset": "prostate-phantom"}


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, first, second=0):
        return self.factor * first + second


def test_munit_losses_by_hand():
    """Images 1 and 2. Source: content 2x, style x, G = c + s. Target: content 3x, style x/2, G = c/2 + s.

    Contents are 2 and 6, and both styles 1. With drawn styles of 0.5 the fakes are 6.5 and 1.5, their
    contents 13 and 4.5, and the round trips 5.5 and 7.5. Both discriminators return their input.
    """
    munit = Munit((1, 1), MunitSettings(translator_width=2, translator_blocks=1, style_widths=(2,)))
    for coder, factors in zip(munit.coders, [(2, 1, 1), (3, 0.5, 0.5)]):
        coder.content, coder.style, coder.generate = map(Scaled, factors)
    munit.discriminators = nn.ModuleList([nn.Identity(), nn.Identity()])
    munit.draw_styles = lambda images: torch.full_like(images, 0.5)
    judged = []
    terms, cycled = munit.losses((torch.ones(1, 1), torch.full((1, 1), 2.0)), judged.append)
    assert {name: term.item() for name, term in terms.items()} == {
        "adversarial": 5.5**2 + 0.5**2,
        "reconstruction": (3 - 1) + (4 - 2),
        "content": (13 - 6) + (4.5 - 2),
        "style": (6.5 - 0.5) + (0.75 - 0.5),
        "cycle": (5.5 - 1) + (7.5 - 2),
    }
    assert cycled == 5.5 and judged == [(0 + 6.5**2) + (1 + 1.5**2)]


@pytest.mark.parametrize(
    ("name", "stages", "terms"),
    [
        ("oracle", 1, {"segmentation"}),
        ("oracle_synth", 3, {"semantic", "translated labels", "target labels"}),
        ("entmin", 1, {"segmentation", "entropy"}),
        ("munit", 2, {"translated labels"}),
        ("munit_sem", 3, {"semantic", "translated labels"}),
        ("munit_sem_entmin", 3, {"semantic", "translated labels", "entropy"}),
        ("munit_sem_pslab", 4, {"semantic", "translated labels", "target labels"}),
        ("semantic_consistency", 4, {"semantic", "translated labels", "target labels", "entropy"}),
    ],
)
def test_the_rows_of_table_1(smoke, name, stages, terms):
    training = smoke(**PROSTATE, method=name).loop
    used = {term for stage in training.stages for term in take_step(training.method, stage, 0)}
    assert len(training.stages) == stages
    assert used & {"semantic", "translated labels", "target labels", "entropy"} == terms - {"segmentation"}


@pytest.mark.parametrize("name", METHODS)
def test_unequal_channels_work_or_are_refused_before_training(smoke, out_dir, name):
    if METHODS[name].method.unequal_channels:
        for direction, channels in [("forward", 15), ("backward", 5)]:
            experiment = smoke(**PROSTATE, method=name, direction=direction, iterations=1)
            assert experiment.run().scored
            assert len(experiment.model().description.preprocessing.channels) == channels
    else:
        with pytest.raises(UserError, match=r"5 source channels with 15.*semantic_consistency"):
            smoke(**PROSTATE, method=name)
        assert not (out_dir / "prostate-phantom").exists()


def test_rows_train_a_shared_stage_once_and_sharing_changes_nothing(smoke, monkeypatch):
    smoke(**PROSTATE, method="munit_sem").run()
    alone = smoke(**PROSTATE, method="semantic_consistency").loop
    alone.shared_dir, alone.checkpoint = None, alone.checkpoint.parent.with_name("alone.safetensors")
    alone.run()

    trained = set()
    monkeypatch.setattr(loop, "take_step", lambda *call: trained.add(call[1].name) or take_step(*call))
    shared = smoke(**PROSTATE, method="semantic_consistency")
    shared.run()
    assert trained == {"pseudo-labels", "target segmenter"}
    torch.testing.assert_close(shared.loop.method.state_dict(), alone.method.state_dict(), rtol=0, atol=0)
    smoke(**PROSTATE, method="munit").run()
    assert "translation" in trained


def test_labelled_fractions_are_nested_and_match_the_baselines(smoke):
    def labelled(method, fraction):
        experiment = smoke(**PROSTATE, method=method, labelled_fraction=fraction, iterations=1)
        subjects, task = experiment.run().config["subjects"]["labelled_target"], experiment.loop.method.task
        assert (
            len(task.labelled_target.slices.spacings)
            == len(subjects)
            == 4 - len(task.unlabelled_target.spacings)
        )
        return set(subjects)

    quarter, half = labelled("semantic_consistency", 0.25), labelled("semantic_consistency", 0.5)
    assert (len(quarter), len(half)) == (1, 2) and quarter < half == labelled("oracle", 0.5)


def test_selection_sees_neither_target_labels_nor_test_subjects(out_dir):
    grid = {"threshold": [0.6, 0.9], "steps": [2]}
    table = select(
        grid, **PROSTATE, method="semantic_consistency", preset="smoke", device="cpu", out_dir=out_dir
    )
    assert sorted(table["threshold"]) == [0.6, 0.9] and table["validation_dice"].is_monotonic_decreasing
    for run in find_runs(out_dir):
        subjects = run.config["subjects"]
        assert (
            len(subjects["held_out_source"]) == 1 and not subjects["test"] and not subjects["labelled_target"]
        )
        assert not run.scored and "verdict01" not in subjects["target"]
