"""The contract that every registered method keeps."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.testing import assert_close

import uda_nb
from uda_nb.data.readers import read_mask, write_nifti
from uda_nb.data.scan import bounding_box
from uda_nb.methods.optimisers import trainable
from uda_nb.methods.registry import METHODS
from uda_nb.networks.architectures import build_segmenter
from uda_nb.networks.segmenter import Architecture
from uda_nb.plots.run import show_method
from uda_nb.training import loop
from uda_nb.training.config import configure
from uda_nb.training.loop import Loop, take_step

UNSUPERVISED = [name for name in METHODS if not name.startswith("oracle")]


def assert_same_weights(first, second):
    assert_close(first.loop.method.state_dict(), second.loop.method.state_dict(), rtol=0, atol=0)


def snapshot(method):
    return {name: parameter.detach().clone() for name, parameter in method.named_parameters()}


@pytest.mark.parametrize("name", METHODS)
def test_each_stage_trains_its_networks_and_no_others(smoke, name):
    training = smoke(method=name).loop
    method, ever = training.method, set()
    for stage in training.stages:
        if stage.begin:
            stage.begin()
        before = snapshot(method)
        for index in range(stage.steps):
            assert all(term.isfinite() for term in take_step(method, stage, index).values())
        owned = {parameter for optimiser in stage.optimisers for parameter in optimiser.parameters}
        for key, parameter in method.named_parameters():
            moved = not torch.equal(parameter, before[key])
            if parameter not in owned:
                assert not moved, f"{stage.name} changed {key}"
            elif parameter.ndim > 1:  # a bias ahead of a normalisation has no gradient
                assert moved, f"{stage.name} did not train {key}"
        ever |= owned
    assert ever >= set(trainable(method)), "a network belongs to no stage"


@pytest.mark.parametrize("name", METHODS)
def test_resuming_gives_the_same_weights_and_a_working_model(smoke, monkeypatch, name):
    unbroken = smoke(method=name)
    unbroken.loop.shared_dir = None
    unbroken.loop.checkpoint = unbroken.folder.parent / "unbroken.safetensors"
    unbroken.loop.run()

    taken = []

    def interrupted_often(*arguments):
        taken.append(arguments)
        if len(taken) % 5 == 0:
            raise KeyboardInterrupt
        return take_step(*arguments)

    monkeypatch.setattr(loop, "take_step", interrupted_often)
    monkeypatch.setattr(Loop, "checkpoint_seconds", 0)
    run = None
    while run is None:
        with suppress(KeyboardInterrupt):
            run = (resumed := smoke(method=name)).run()
    assert len(taken) > 5
    assert_same_weights(resumed, unbroken)
    assert resumed.loop.position.log == unbroken.loop.position.log

    [case] = resumed.test_cases
    scan, reference = case.read()
    scan = scan.crop(resumed.benchmark.region(reference))
    model = uda_nb.load_model(run.folder, "cpu")
    expected = resumed.model().examine(scan).probabilities
    np.testing.assert_allclose(model.examine(scan).probabilities, expected, atol=1e-6)
    assert model.predict(scan).grid.matches(scan.grid)
    figure = show_method(resumed)
    assert figure is None or figure.axes[0].images


def scramble_labels(path):
    """Shuffle the labels within their bounding box, whose corners keep the box as it was."""
    mask = read_mask(path)
    labels = mask.labels.copy()
    inside = labels[bounding_box(np.isin(labels, [205, 420, 421, 500, 820]))]
    inside[...] = np.random.default_rng(0).permutation(inside.ravel()).reshape(inside.shape)
    inside[0, 0, 0] = inside[-1, -1, -1] = 500
    write_nifti(path, labels, mask.grid)


@pytest.fixture(scope="module")
def scrambled_data(official_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scrambled")
    for path in (official_data / "mmwhs").glob("*/*"):
        (copy := folder / "mmwhs" / path.name).parent.mkdir(exist_ok=True)
        copy.write_bytes(path.read_bytes())
        if path.match("ct_*_label.nii.gz"):
            scramble_labels(copy)
    return folder


@pytest.mark.parametrize("name", [*UNSUPERVISED, "oracle"])
def test_target_labels_change_no_weight(smoke, official_data, scrambled_data, name):
    pair = [
        smoke(dataset="mmwhs", method=name, data_dir=folder) for folder in (official_data, scrambled_data)
    ]
    assert not np.array_equal(*(experiment.prepared["target"][0].labels for experiment in pair))
    for experiment in pair:
        experiment.loop.shared_dir = None
        experiment.loop.run()
    if name == "oracle":  # shows that the comparison can fail
        with pytest.raises(AssertionError):
            assert_same_weights(*pair)
    else:
        assert_same_weights(*pair)


@pytest.mark.parametrize("name", METHODS)
def test_steps_run_in_bfloat16(smoke, name):
    training = smoke(method=name, iterations=1, overrides={"precision": "bfloat16", "batch_size": 2}).loop
    kinds = set()
    for layer in training.method.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda *call: kinds.add(call[2].dtype))
    for stage in training.stages:
        for term in take_step(training.method, stage, 0).values():
            assert term.isfinite()
    assert torch.bfloat16 in kinds
    assert {parameter.dtype for parameter in training.method.parameters()} == {torch.float32}


FIRST_OF_EACH_CLASS = list({entry.method: name for name, entry in reversed(METHODS.items())}.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_OF_EACH_CLASS)
def test_a_step_at_the_published_size(smoke, name):
    """The published networks on 256² slices, from random weights, with the smallest batch and no repeated stage."""
    published = configure(dataset="mmas-phantom", method=name, preset="paper").settings()
    fewer = {"batch_size": 2, "translation_batch_size": 1, "turns": 1, "rounds": 1, "critic_updates": 1}
    overrides = {key: min(value, fewer[key]) for key, value in published if key in fewer}
    overrides |= {"pretrained": False, "phantom_subjects": 5, "slice_mm": 150}
    training = smoke(dataset="mmas-phantom", method=name, preset="paper", overrides=overrides).loop
    assert training.method.settings.crop == (256, 256)
    before = snapshot(training.method.segmenter)
    for stage in training.stages:
        assert all(term.isfinite() for term in take_step(training.method, stage, 0).values())
    assert any(
        not torch.equal(value, before[key]) for key, value in snapshot(training.method.segmenter).items()
    )


@pytest.mark.slow
def test_the_large_segmenter_starts_from_the_downloaded_resnet50():
    backbone = build_segmenter(Architecture(name="large", channels=1, classes=2, width=64), True).backbone
    published = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    assert_close(backbone.layer3[5].conv3.weight, published["layer3.5.conv3.weight"])
    assert_close(backbone.conv1.weight[:, 0], published["conv1.weight"].sum(1))
