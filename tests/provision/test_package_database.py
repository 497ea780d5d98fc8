"""Real dpkg, apt and rpm, each on a database of its own in a temporary folder."""

import hashlib
import subprocess

import pytest
from ansible_collections.rdma_launch.cluster.plugins.module_utils.packages import apt, dnf
from ansible_collections.rdma_launch.cluster.plugins.module_utils.packages.sources import Sources

from support.needs import needs


def run(*command):
    subprocess.run(command, check=True, capture_output=True)


class Debs:
    def __init__(self, top, monkeypatch):
        needs("dpkg", "apt-get")
        self.top, self.manager = top, apt.Apt(Sources())
        for folder in ("dpkg", "etc/apt.conf.d", "etc/preferences.d", "state/lists/partial", "cache/archives/partial"):
            (top / folder).mkdir(parents=True)
        (top / "dpkg/status").touch()
        places = {"Etc": "etc", "State": "state", "State::status": "dpkg/status", "Cache": "cache", "Log": ""}
        settings = [f'Dir::{key} "{top / place}";' for key, place in places.items()]
        (top / "apt.conf").write_text("\n".join([*settings, 'DPkg::Options:: "--log=/dev/null";\n']))
        monkeypatch.setenv("APT_CONFIG", str(top / "apt.conf"))
        monkeypatch.setenv("DPKG_ADMINDIR", str(top / "dpkg"))
        monkeypatch.setenv("DPKG_FORCE", "not-root,bad-path,depends")

    def install(self, name, needs=""):
        tree = self.top / "trees" / name
        files = tree / self.top.relative_to("/") / "files"
        for folder in (files, tree / "DEBIAN"):
            folder.mkdir(parents=True)
        (tree / "DEBIAN").chmod(0o755)
        for kind in ("conf", "data"):
            (files / f"{name}.{kind}").write_text("shipped")
        control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n"
        (tree / "DEBIAN/control").write_text(control + (f"Depends: {needs}\n" if needs else ""))
        (tree / "DEBIAN/conffiles").write_text(f"{self.top}/files/{name}.conf\n")
        run("dpkg-deb", "--build", "-Znone", tree)
        run("dpkg", "--log=/dev/null", "--install", f"{tree}.deb")


class Rpms:
    def __init__(self, top, monkeypatch):
        needs("rpm")
        self.top, self.manager = top, dnf.Dnf(Sources())
        (top / ".rpmmacros").write_text(f"%_dbpath {top}/db\n%_topdir {top}\n%_build_name_fmt %%{{NAME}}.rpm\n")
        monkeypatch.setenv("HOME", str(top))
        monkeypatch.setattr(dnf, "_LOCKS", top / "locks")

    def install(self, name, needs=""):
        stem = f"{self.top}/files/{name}"
        lines = [f"Name: {name}", "Version: 1", "Release: 1", "Summary: none", "License: none", "AutoReqProv: no"]
        lines += [f"Requires: ({needs.replace('|', 'or')})" if "|" in needs else f"Requires: {needs}"] if needs else []
        lines += ["%description", "%install", f"mkdir -p %{{buildroot}}{self.top}/files"]
        lines += [f"printf shipped > %{{buildroot}}{stem}.{kind}" for kind in ("conf", "data")]
        (self.top / "spec").write_text("\n".join([*lines, "%files", f"%config {stem}.conf", f"{stem}.data\n"]))
        run("rpmbuild", "-bb", "--define=__os_install_post %{nil}", self.top / "spec")
        run("rpm", "--install", "--nodeps", self.top / f"RPMS/{name}.rpm")


@pytest.fixture(params=[Debs, Rpms])
def host(request, tmp_path, monkeypatch):
    return request.param(tmp_path, monkeypatch)


def test_a_file_is_as_shipped_until_it_is_edited(host):
    host.install("aa")
    conf, data, stray = (host.top / "files" / name for name in ("aa.conf", "aa.data", "aa.*"))
    assert not host.manager.as_shipped(stray)
    stray.write_text("shipped")
    assert [host.manager.as_shipped(it) for it in (conf, data, stray)] == [True, True, False]
    for path in (conf, data):
        path.write_text("Shipped")
        assert not host.manager.as_shipped(path)


def test_ucfs_record_counts_while_its_package_is_installed(tmp_path, monkeypatch):
    host, path = Debs(tmp_path, monkeypatch), tmp_path / "exports"
    monkeypatch.setattr(apt, "_UCF", tmp_path)
    path.write_text("shipped")
    (tmp_path / "registry").write_text(f"aa \t {path}\n")
    (tmp_path / "hashfile").write_text(f"{hashlib.md5(b'shipped').hexdigest()}  {path}\n")
    assert not host.manager.as_shipped(path)
    host.install("aa")
    assert host.manager.as_shipped(path)
    path.write_text("edited")
    assert not host.manager.as_shipped(path)


@pytest.mark.parametrize("purge", [True, False])
def test_only_named_packages_that_nothing_needs_are_removed(host, monkeypatch, purge):
    packages = {"lib": "", "tool": "lib", "site": "tool | absent", "orphan": "", "aa": "bb, orphan", "bb": "aa"}
    for name, needed in packages.items():
        host.install(name, needed)
    if isinstance(host, Debs):
        monkeypatch.setenv("DPKG_FORCE", "not-root,bad-path")
    (host.top / "files/aa.conf").write_text("edited")
    assert host.manager.remove(["lib", "tool", "aa", "bb", "absent"], purge) == ["lib", "tool"]
    assert set(packages) & set(host.manager.installed()) == {"lib", "tool", "site", "orphan"}
    assert bool(list(host.top.glob("files/aa.conf*"))) != purge
    assert host.manager.remove(["absent"], purge) == []
