import pytest

from rdma_launch.job.load import load_job


@pytest.fixture
def load(tmp_path):
    def load(text, *assignments):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_job(tmp_path / "job.yaml", assignments)

    return load
