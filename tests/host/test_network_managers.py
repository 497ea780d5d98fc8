"""What we give networkd and NetworkManager. tests/machines has the real ones."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.host import network_manager, networkd
from rdma_launch.host.links import LinkSettings
from rdma_launch.host.network_manager import Device
from rdma_launch.host.networkd import SiteFiles

LINK = LinkSettings("ens1", 4200, "192.0.2.1/24", None, 4791, True)
NAMES = st.text(st.characters(codec="ascii", min_codepoint=33, max_codepoint=126, exclude_characters="/:"), min_size=1)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.setattr(networkd, "FOLDERS", (tmp_path / "etc", tmp_path / "run"))
    (tmp_path / "run/50-site.network.d").mkdir(parents=True)
    return tmp_path


@pytest.mark.parametrize(
    ("match", "drop_in", "shared"),
    [
        ("Name=ens1", "", False),
        ("PermanentMACAddress = 02:00:00:00:00:01\nName=en*", "", False),
        ("Name=en*", "[Match]\nName=\nName=ens1", False),
        ("Name=ens1", "[Match]\nName=ens2", True),
        ("Name=ens1 \\\n ens2", "", True),
        ("Name=!ens0", "", True),
        ("Name=ens[12]", "", True),
        ("Type=ether\n#Name=ens1\n[Link]\nName=ens1", "", True),
    ],
)
def test_an_address_goes_in_no_file_that_another_link_may_match(folders, match, drop_in, shared):
    file = folders / "run/50-site.network"
    file.write_text(f"[Match]\n{match}\n")
    (folders / "run/50-site.network.d/more.conf").write_text(drop_in)
    files = networkd.wanted_files(LINK, SiteFiles(str(file)))
    alias = "50-site-rdma-launch-ens1.network"
    (addressed,) = [path for path, content in files.items() if "Address=" in str(content)]
    assert addressed == f"{folders}/etc/{alias if shared else file.name}.d/zz-rdma-launch.conf"
    if shared:
        assert files[f"{folders}/etc/{alias}"] == file and f"{folders}/etc/{alias}.d/more.conf" in files
        assert "Name=\nName=ens1\n" in files[addressed] and alias < file.name


def test_a_link_that_networkd_does_not_manage_gets_no_file(folders):
    assert networkd.wanted_files(LINK, SiteFiles()) == {}


@given(st.dictionaries(NAMES, st.tuples(NAMES, st.booleans())), st.sampled_from(["* ", "● ", ""]))
def test_networkctls_status_is_read(links, bullet):
    text = "".join(
        f"{bullet}{index}: {name}   \n   Link File: n/a\nNetwork File: /run/a {file}\n      /etc/drop-in.conf\n"
        f"   State: routable ({'configured' if managed else 'unmanaged'})\n\n"
        for index, (name, (file, managed)) in enumerate(links.items())
    )
    expected = {name: SiteFiles(f"/run/a {file}" if managed else None) for name, (file, managed) in links.items()}
    assert networkd.parse_status(text) == expected


@given(st.lists(st.dictionaries(NAMES, st.text("a :\\"), min_size=1)))
def test_nmclis_records_are_read(records):
    text = "\n".join("".join(f"{key}:{value}\n" for key, value in record.items()) for record in records)
    assert network_manager.parse_records(text) == records


@pytest.mark.parametrize(
    ("device", "method", "priority", "known", "expected"),
    [
        (Device(100, profile="active"), "auto", "-999", "", "active"),
        (Device(100, external=True, profile="generated"), "auto", "-999", "", None),
        (Device(70), "auto", "0", "", None),
        (Device(70), "auto", "0", "stored", "stored"),
        (Device(20), "auto", "0", "", "stored"),
        (Device(20), "auto", "-999", "", None),
        (Device(10), "manual", "0", "", "stored"),
        (None, "auto", "0", "", "stored"),
    ],
)
def test_which_profile_is_the_sites(device, method, priority, known, expected):
    keys = ("connection.uuid", "connection.interface-name", "connection.autoconnect-priority", "ipv4.method")
    profiles = [
        dict(zip(keys, it, strict=True))
        for it in [("other", "ens0", "0", "manual"), ("stored", "ens1", priority, method)]
    ]
    assert network_manager.site_profile("ens1", device, profiles, known) == expected


@given(NAMES)
def test_the_dispatcher_script_acts_on_its_own_links_alone(name):
    files = network_manager.wanted_files([LinkSettings(name)], [], ["printf", "%s"])
    script = f"run() (\n{files[network_manager.DISPATCHER_SCRIPT]})\n" + 'run "$1" up; run "$1x" up; run "$1" hostname'
    assert subprocess.check_output(["sh", "-c", script, "sh", name], text=True) == name
