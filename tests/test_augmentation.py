import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import write_classes
from PIL import Image, ImageEnhance
from torch.testing import assert_close

from fewstep.data import ImageSet
from fewstep.data.images import augmentation


def test_each_image_gets_its_own_window_of_the_padded_image():
    image = 1 + torch.rand(3, 5, 4)
    padded = F.pad(image, [1] * 4)
    windows = {padded[:, down : down + 5, across : across + 4].numpy().tobytes() for down, across in np.ndindex(3, 3)}
    cropped = augmentation.crop(image.expand(200, -1, -1, -1), 1, np.random.default_rng(0))
    assert {each.numpy().tobytes() for each in cropped} == windows


@pytest.mark.parametrize("channels", [1, 3])
def test_jitter_is_pillows(channels):
    pixels = np.random.default_rng(1).integers(0, 256, (4, 8, 8, channels), dtype=np.uint8)
    result = augmentation.jitter(torch.from_numpy(pixels).movedim(3, 1) / 255, 0.4, np.random.default_rng(0))
    for array, ours, factors in zip(pixels, result, np.random.default_rng(0).uniform(0.6, 1.4, (3, 4)).T, strict=True):
        image = Image.fromarray(array.squeeze())
        for step, factor in zip(
            (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), factors, strict=True
        ):
            image = step(image).enhance(factor)
        assert np.abs(255 * ours.movedim(0, 2).squeeze().numpy() - np.asarray(image)).max() < 4


def test_augmented_tasks_repeat_and_batches_keep_their_labels(tmp_path):
    images = ImageSet.read(write_classes(tmp_path, [f"class{number:02}" for number in range(16)]), size=16)
    one, again, plain = (
        next(iter(images.tasks("train", queries=2, **how))) for how in [{"crop": 2, "jitter": 0.4}] * 2 + [{}]
    )
    assert_close(one, again)
    assert one.query_x.shape == plain.query_x.shape and not one.query_x.equal(plain.query_x)

    batches, labels = images.batches("train", ways=9, shots=1, queries=1, rotations=True), {}
    for _, batch in zip(range(60), batches, strict=False):
        assert batch.support_y.equal(batch.query_y)
        for image, label in zip(batch.support_x, batch.support_y.tolist(), strict=True):
            assert (labels.setdefault(label, image) - image).abs().max() < 0.2  # the same pattern, with other noise
    assert sorted(labels) == list(range(batches.classes)) == list(range(24))
