import functools

import pytest

from tests.operations.manifests import K8S, OVERLAYS, Manifests


@pytest.fixture(scope="session")
def render(program):
    return functools.cache(lambda folder: Manifests(program("kubectl"), folder))


@pytest.fixture(params=OVERLAYS)
def overlay(request):
    return K8S / "overlays" / request.param


@pytest.fixture
def manifests(render, overlay):
    return render(overlay)
