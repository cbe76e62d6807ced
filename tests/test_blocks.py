import numpy as np
import pytest

from jaxstream.data.loader import LoadedClip
from jaxstream.training.features import frame_blocks


def rebuilt(blocks, devices, per_device, size):
    """What the devices would hold after inserting every block."""
    held = np.zeros((devices, per_device + 1, 64, 3), int)
    for _, places, frames in blocks:
        assert [len(block) for block in frames] == [size] * devices
        for device in range(devices):
            held[device, places[device][:, 0], places[device][:, 1]] = frames[device]
    return held[:, :per_device].reshape(devices * per_device, 64, 3)


@pytest.mark.parametrize("seed", range(20))
def test_every_frame_reaches_its_place(seed):
    random = np.random.default_rng(seed)
    devices, per_device, size = (int(random.integers(1, most)) for most in (5, 4, 24))
    rows, (pixels, features) = [], np.zeros((2, devices * per_device, 64, 3), int)
    for place in range(devices * per_device):
        count, kind = random.integers(1, 65), random.integers(4)
        missing = np.sort(random.choice(count, random.integers(1, count + 1), replace=False))
        row = LoadedClip()
        if kind & 1:
            row = row._replace(missing=missing, frames=random.integers(1, 256, (len(missing), 3), np.uint8))
            pixels[place, missing] = row.frames
        if kind & 2:
            row = row._replace(features=random.integers(1, 2**15, (count, 3), np.uint16))
            features[place, :count] = row.features
        rows.append(row)
    blocks = list(frame_blocks(rows, devices, size, np.int16))
    cached = [block for block in blocks if block.are_cached]
    np.testing.assert_array_equal(rebuilt(blocks[len(cached) :], devices, per_device, size), pixels)
    np.testing.assert_array_equal(rebuilt(cached, devices, per_device, max(size, 16)), features)


def test_only_the_end_of_a_row_is_copied():
    rows = [LoadedClip(missing=np.arange(20), frames=np.ones((20, 3), np.uint8)) for _ in range(2)]
    shared = [np.shares_memory(blocks.frames[1], rows[1].frames) for blocks in frame_blocks(rows, 2, 8, np.int16)]
    assert shared == [True, True, False]
