import pytest


@pytest.fixture(autouse=True)
def quick_clients(no_system_authorities):
    """No test here relies on the system's authorities."""
