import pytest

from support.soft_verbs import soft_launchers


@pytest.fixture
def start_cluster(tmp_path):
    with soft_launchers(tmp_path) as start:
        yield start
