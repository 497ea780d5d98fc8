import pytest

from support.places import ROOT

pytestmark = pytest.mark.verl


def test_every_transport_returns_what_stock_returns(offline):
    script = str(ROOT / "tests/reward/against_stock.py")
    offline.job(command=["python", script], cpus_per_node=4, env={"PYTHONPATH": str(ROOT / "tests")})
    assert "all agree" in offline.submit("--local").output()
