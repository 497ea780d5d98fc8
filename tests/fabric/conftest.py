import pytest

from support.sysfs import Tree


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "root")
