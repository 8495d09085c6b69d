import numpy as np
import pytest
import torch

from revgen.evaluation.display import grid
from tests.models import random_images


@pytest.mark.parametrize("channels", [1, 3])
def test_a_grid_is_filled_row_by_row(channels):
    images = random_images(5, (channels, 60, 70))
    sheet = np.atleast_3d(grid(torch.tensor(images)))
    assert sheet.shape == (2 * 62, 3 * 72, channels)
    assert np.array_equal(sheet[63:123, 73:143], images[4].transpose(1, 2, 0))
