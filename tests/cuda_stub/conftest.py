import pytest

from tests.cuda_stub.process import PYTHON


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda_stub: runs the GPU wheel against stubs; run by `make test-cuda-stub`")


@pytest.fixture(scope="session", autouse=True)
def stub_environment():
    if not PYTHON.exists():
        pytest.skip("Make the stubs' environment first: python tests/cuda_stub/build.py")
