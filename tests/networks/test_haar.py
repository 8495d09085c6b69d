import pytest
import torch

from revgen.networks import haar
from revgen.networks.basis import Basis
from revgen.networks.heads import smooth_bands

SHAPES = [(1, 1, 1), (1, 2, 2), (1, 7, 7), (3, 5, 12), (3, 1, 9), (1, 28, 3)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_basis_is_orthonormal(shape):
    identity = torch.eye(torch.Size(shape).numel(), dtype=torch.float64)
    basis = haar.transform(identity.view(-1, *shape))
    torch.testing.assert_close(basis.flatten(1) @ basis.flatten(1).T, identity)
    torch.testing.assert_close(haar.inverse(basis).flatten(1), identity)


def test_a_two_by_two_image_has_the_textbook_coefficients():
    coefficients = haar.transform(torch.tensor([[[1.0, 2], [4, 8]]]))
    torch.testing.assert_close(coefficients, torch.tensor([[[15.0, -5], [-9, 3]]]) / 2)


def test_grey_has_no_chroma():
    assert haar.transform(torch.rand(1, 6, 6).expand(3, 6, 6))[1:].abs().max() < 1e-6


def test_the_low_band_of_a_plane_implies_its_details_away_from_the_border():
    rows, columns = torch.arange(16.0).double()[:, None], torch.arange(24.0).double()
    image = (3 + 0.5 * rows - 0.2 * columns)[None, None]
    for level, ones in zip(haar.pyramid(image)[:2], haar.pyramid(image**0), strict=False):
        implied = torch.stack(smooth_bands(level[0], ones[0]))
        torch.testing.assert_close(implied[1:, ..., 1:-1, 1:-1], level[1:, ..., 1:-1, 1:-1])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_flat_image_of_any_size_is_smooth(shape):
    for ones in haar.pyramid(torch.ones(1, 1, *shape[1:])):
        assert torch.stack(smooth_bands(7 * ones[0], ones[0])).abs().max() < 1e-5


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_groups_hold_each_coefficient_once(shape):
    counts = torch.zeros(shape)
    for index in Basis(shape).groups():
        counts[index] += 1
    assert (counts == 1).all()
