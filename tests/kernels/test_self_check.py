import pytest

from pallas_kernels.self_check import TOLERANCE, check_kernels
from tests.kernels.conftest import ON_HOPPER, checked_pallas, needs_kernels


@pytest.mark.slow
@pytest.mark.exhaustive
@needs_kernels
def test_the_kernels_pass_their_own_check():
    for finding in check_kernels(checked_pallas()):
        # The interpreter's wgmma is NumPy's matmul, whose order of summation depends on the shape.
        assert finding.passed if ON_HOPPER else finding.error < TOLERANCE, finding
