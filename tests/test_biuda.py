"""BiUDA's losses have the values of the paper's equations, and train the right networks only."""

import math

import pytest
import torch
from torch import nn

from uda_nb.data.slices import Batch
from uda_nb.methods.biuda import BiUDA
from uda_nb.methods.registry import METHODS
from uda_nb.networks.segmenter import Segmenter
from uda_nb.training.example import example_method
from uda_nb.training.loop import take_step


class Doubling(Segmenter):
    """Content 2x; logits (0, content)."""

    def extract(self, images):
        return [2 * images]

    def head(self, code):
        return torch.cat([0 * code, code], 1)


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.forward = formula


@pytest.fixture(params=[False, True], ids=["paper", "shielded"])
def by_hand(request):
    """BiUDA on one-pixel images, source 1 and target 3, with networks simple enough to follow.

    Contents are 2 and 6. Patterns x + d are 1 and 4. G = c/4 + p reconstructs 1.5 and 5.5, and
    translates source to 4.5 and target to 2.5. The source's discriminator is x/10, the target's x/5.
    """
    method = example_method(BiUDA, shield_encoder=request.param, jitter=0, game="least_squares")
    method.segmenter = Doubling(method.segmenter.architecture)
    method.pattern_encoders = nn.ModuleList([Formula(lambda x, d: x + d.view(-1, 1, 1, 1))])
    method.generator = Formula(lambda content, pattern: content / 4 + pattern)
    method.discriminators = nn.ModuleList([Formula(lambda x: x / 10), Formula(lambda x: x / 5)])
    source = Batch(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, dtype=torch.long))
    return method, source, method.recompose(source.images, torch.full((1, 1, 1, 1), 3.0))


def test_the_four_recomposed_images(by_hand):
    *_, images = by_hand
    assert images.reconstructed.ravel().tolist() == [1.5, 5.5]
    assert images.translated.ravel().tolist() == [4.5, 2.5]


def test_losses_by_hand(by_hand):
    method, source, images = by_hand
    terms = method.translation_losses(images) | method.label_losses(source, images, with_translations=True)

    def segmentation(logit):  # the background's Dice is 1e-5 / (q² + 1e-5)
        p = 1 / (1 + math.exp(-logit))
        return -math.log(p) + 1 - (2 * p / (p**2 + 1) + 1e-5 / ((1 - p) ** 2 + 1e-5)) / 2

    expected = {
        "reconstruction": 0.5 + 2.5,
        "adversarial": (0.25 - 1) ** 2 + (0.9 - 1) ** 2,
        "consistency": (3 - 2) + (11 - 6) + (1.5 - 1) + (6.5 - 4),
        "source labels": segmentation(2),
        "translated labels": segmentation(9),
    }
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, abs=1e-4)
    judged = ((0.1 - 1) ** 2 + 0.25**2) / 2 + ((0.6 - 1) ** 2 + 0.9**2) / 2
    assert method.discriminator_loss(images).item() == pytest.approx(judged)


def networks(method):
    head = set(method.segmenter.head.parameters())
    return {
        "Ec": [parameter for parameter in method.segmenter.parameters() if parameter not in head],
        "S": list(head),
        "Ep": list(method.pattern_encoders.parameters()),
        "G": list(method.generator.parameters()),
        "D": list(method.discriminators.parameters()),
    }


PAPER = {"shield_encoder": False, "jitter": 0, "translated_share": 1, "consistency_share": 1}
ROUTES = [
    (PAPER, "reconstruction", "Ec Ep G"),
    (PAPER, "consistency", "Ec Ep G"),
    (PAPER, "adversarial", "Ec Ep G"),
    (PAPER, "source labels", "Ec S"),
    (PAPER, "translated labels", "Ec S"),
    (PAPER | {"detach_translation": False}, "translated labels", "Ec S Ep G"),
    (PAPER, "discriminator", "D"),
    ({}, "reconstruction", "Ep G"),
    ({}, "consistency", "Ep G"),
    ({}, "adversarial", "Ep G"),
    ({}, "source labels", "Ec S"),
    ({}, "translated labels", "Ec S"),
    ({}, "discriminator", "D"),
]


@pytest.mark.parametrize(("settings", "term", "expected"), ROUTES)
def test_each_loss_moves_the_right_networks_only(settings, term, expected):
    method = example_method(BiUDA, **settings, label_consistency_start=0, weight_decay=0)
    for name in ["translation_losses", "label_losses"]:
        losses = getattr(method, name)
        setattr(
            method, name, lambda *a, f=losses: {key: value * (key == term) for key, value in f(*a).items()}
        )
    judge = method.discriminator_loss
    method.discriminator_loss = lambda images: judge(images) * (term == "discriminator")

    before = {parameter: parameter.detach().clone() for parameter in method.parameters()}
    take_step(method, method.stages()[-1], 0)
    moved = {name for name, group in networks(method).items() if any((p != before[p]).any() for p in group)}
    assert moved == set(expected.split())


def test_shielded_encoder_keeps_target_images_out_of_its_statistics():
    method = example_method(BiUDA)
    before = {name: buffer.clone() for name, buffer in method.segmenter.named_buffers()}
    method.translation_losses(method.recompose(method.task.source.draw(2).images, method.task.target.draw(2)))
    torch.testing.assert_close(dict(method.segmenter.named_buffers()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "encoders", "extra"),
    [
        ("drpl", 2, set()),
        ("drpl_cpc", 2, {"consistency"}),
        ("drpl_cpc_lc", 2, {"consistency", "translated labels"}),
        ("biuda", 1, {"consistency", "translated labels"}),
    ],
)
def test_ablation_rows(name, encoders, extra):
    method = example_method(BiUDA, **METHODS[name].fixed, label_consistency_start=0)
    terms = take_step(method, method.stages()[-1], 0)
    assert set(terms) == {"reconstruction", "adversarial", "discriminator", "source labels"} | extra
    assert len(method.pattern_encoders) == encoders


def test_paper_preset_is_the_published_recipe(smoke):
    settings = smoke(dataset="mmas-phantom").config.model_copy(update={"preset": "paper"}).settings()
    assert (settings.segmenter, settings.crop, settings.batch_size, settings.steps) == (
        "psp101",
        (256, 256),
        8,
        30_000,
    )
    weights = (
        settings.consistency_weight,
        settings.label_weight,
        settings.reconstruction_weight,
        settings.adversarial_weight,
    )
    assert weights == (0.01, 1, 0.5, 0.01)
    assert (settings.optimiser, settings.rate, settings.generator_rate, settings.discriminator_rate) == (
        "sgd",
        2.5e-4,
        1e-3,
        1e-4,
    )
