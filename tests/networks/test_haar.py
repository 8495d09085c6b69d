import pytest
import torch

from revgen.networks import haar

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


def test_the_low_band_of_a_plane_implies_its_details():
    rows, columns = torch.arange(16.0).double()[:, None], torch.arange(8.0).double()
    image = (3 + 0.5 * rows - 0.2 * columns + 0.1 * rows * columns)[None]
    levels = zip(haar.pyramid(image)[:2], haar.pyramid(torch.ones_like(image)), strict=False)
    for level, constant in levels:
        low = level[:, : level.shape[1] // 2, : level.shape[2] // 2]
        torch.testing.assert_close(haar.smooth(low, constant[0]), level)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_flat_image_of_any_size_is_smooth(shape):
    for constant in haar.pyramid(torch.ones(1, *shape[1:])):
        low = 7 * constant[:, : haar.half(constant.shape[1]), : haar.half(constant.shape[2])]
        torch.testing.assert_close(haar.smooth(low, constant[0]), 7 * constant)
