import pytest

import seesay
from tests.vlm.oracle import Oracle


@pytest.fixture(scope="module", params=["smolvlm", "internvl"])
def base(request, tiny_vlms):
    return tiny_vlms(request.param)


@pytest.fixture(scope="module")
def oracle(base):
    return Oracle(base)


@pytest.fixture
def ours(base):
    return seesay.load(base, precision="fp32")
