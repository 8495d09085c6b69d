import pytest
import torch

from revgen.learned import haar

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
