import torch
from scipy import stats

from revgen.core.noise import uniform


def test_noise_is_uniform_and_strictly_inside_the_interval():
    v = uniform(0, range(2000), (5, 28, 28))
    assert 0 < v.min() < 1e-6
    assert 1 - 1e-6 < v.max() < 1
    assert stats.kstest(v[:20].flatten(), "uniform").pvalue > 1e-4


def test_a_row_depends_on_its_seed_and_index_alone():
    assert torch.equal(uniform(3, range(10), (3, 3))[4:6], uniform(3, range(4, 6), (3, 3)))
    assert torch.equal(uniform(3, range(2), (4, 3))[:, :3], uniform(3, range(2), (3, 3)))


def test_seeds_share_no_streams():
    rows = torch.cat([uniform(seed, range(50), (4,)) for seed in (0, 1, 2, 2**32, 2**64 - 1)])
    assert len(rows.unique(dim=0)) == len(rows)
