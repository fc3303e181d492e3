import pytest
from pytest import approx

from nvtop_py.kernels.occupancy import LIMITS, occupancy, sms_at_most, waves

KIB = 1024


# Threads, blocks and KiB of shared memory per SM, from NVIDIA's programming guide and occupancy header.
@pytest.mark.parametrize(
    ("capability", "threads", "blocks", "shared_kib"),
    [
        ((7, 0), 2048, 32, 96),
        ((7, 5), 1024, 16, 64),
        ((8, 0), 2048, 32, 164),
        ((8, 6), 1536, 16, 100),
        ((8, 7), 1536, 16, 164),
        ((8, 9), 1536, 24, 100),
        ((9, 0), 2048, 32, 228),
        ((10, 0), 2048, 32, 228),
        ((10, 3), 2048, 32, 228),
        ((11, 0), 1536, 24, 228),
        ((12, 0), 1536, 24, 100),
        ((12, 1), 1536, 24, 100),
    ],
)
def test_each_generation_has_its_published_limits(capability, threads, blocks, shared_kib):
    assert occupancy(capability, 256, 16, 0) == (threads // 256, 100, "warps")
    assert occupancy(capability, 32, 16, 0)[::2] == (blocks, "blocks")
    half_bytes = shared_kib * KIB // 2 - (KIB if capability >= (8, 0) else 0)
    assert occupancy(capability, 32, 16, half_bytes)[::2] == (2, "shared memory")
    assert occupancy(capability, 32, 16, half_bytes + 1)[::2] == (1, "shared memory")


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "expected"),
    [
        (128, 168, 73_728, (3, 18.75, "registers")),  # cuBLAS's DGEMM of 512
        (128, 126, 73_728, (3, 18.75, "shared memory")),  # the same with a target of 8 SMs
        (256, 32, 0, (8, 100, "warps")),
        (256, 33, 0, (6, 75, "registers")),  # a warp takes 1,280 registers, so 12 fit in a partition
        (33, 40, 0, (24, 75, "registers")),  # the thirty-third thread costs a whole warp
        (1024, 65, 0, (0, 0, "registers")),
    ],
)
def test_an_h100_holds_what_a_hand_calculation_gives(threads, registers, shared_bytes, expected):
    assert occupancy((9, 0), threads, registers, shared_bytes) == expected


def test_limits_that_are_not_known_give_no_figure():
    assert (6, 0) not in LIMITS
    assert [occupancy(capability, 128, 32, 0) for capability in (None, (6, 0), (99, 0))] == [None] * 3
    assert (sms_at_most(8, None), waves(8, 132, None), waves(8, 132, occupancy((9, 0), 1024, 65, 0))) == (
        None,
    ) * 3


def test_a_grid_covers_no_more_sms_than_it_has_blocks():
    assert (sms_at_most(8, 132), sms_at_most(10**6, 132)) == (8, 132)
    assert waves(128, 132, occupancy((9, 0), 128, 168, 73_728)) == approx(128 / 396)
