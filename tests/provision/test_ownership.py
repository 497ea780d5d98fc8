"""The ledger, on real files in a folder of the test's own."""

import base64
from types import SimpleNamespace

import pytest
from ansible_collections.rdma_launch.cluster.plugins.module_utils import ledger, managed_files, ownership, survey
from ansible_collections.rdma_launch.cluster.plugins.module_utils.managed_files import (
    FILE_OPTIONS,
    claiming,
    file_changes,
    removal,
)
from ansible_collections.rdma_launch.cluster.plugins.module_utils.rdma_launch.errors import LaunchError
from ansible_collections.rdma_launch.cluster.plugins.module_utils.rdma_launch.host import system
from ansible_collections.rdma_launch.cluster.plugins.modules import uninstall
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.leaving import leaving_problems, what_jobs_would_lose

from support.needs import needs
from support.surveys import facts


@pytest.fixture
def file(tmp_path, monkeypatch):
    needs("dpkg-query")
    monkeypatch.setattr(system, "STATE", tmp_path / "state")
    monkeypatch.setattr(system, "RUN", tmp_path)
    monkeypatch.setattr(ledger, "BACKUPS", tmp_path / "backups")
    monkeypatch.setattr(ledger, "KIT", tmp_path / "kit")
    monkeypatch.setattr(ledger.CONSENT, "replace", [])
    monkeypatch.setattr(ledger.CONSENT, "keep", [])
    return tmp_path / "some.conf"


def spec(file, **keys):
    own = {"owner": file.parent.owner(), "group": file.parent.group()}
    return {**dict.fromkeys(FILE_OPTIONS), "path": str(file), "state": "file", "when": True, **own, **keys}


def apply(changes):
    return [change.apply() or change.what for change in changes]


def write(file, **keys):
    return apply(file_changes(spec(file, **keys)))


def conflict(file):
    return ownership.conflict_at(str(file), ledger.Ledger.load())


def backups():
    return [path.read_text() for path in sorted(ledger.BACKUPS.rglob("*")) if path.is_file()]


def test_a_file_of_ours_changes_freely_and_goes_without_a_trace(file):
    assert write(file, content="a\n") and write(file, content="b\n") and not write(file, content="b\n")
    apply(removal(str(file)))
    assert not file.exists() and backups() == [] and ledger.Ledger.load().files == {}


def test_the_sites_file_is_refused_whatever_it_says_and_comes_back_after_consent(file):
    file.write_text("# Written by rdma-launch.\n")
    file.chmod(0o604)
    before = file.stat()
    with pytest.raises(LaunchError, match="did not write it"):
        write(file, content="ours\n")
    assert write(file, state="absent") == [] and file.read_text() == "# Written by rdma-launch.\n"
    ledger.CONSENT.replace.append(str(file))
    write(file, content="ours\n", mode="0600")
    ledger.CONSENT.replace.clear()
    write(file, content="ours again\n")
    apply(removal(str(file)))
    assert file.read_text() == "# Written by rdma-launch.\n"
    assert (file.stat().st_mode, file.stat().st_mtime_ns) == (before.st_mode, before.st_mtime_ns)


def test_an_edit_is_shown_and_then_kept_or_backed_up(file):
    write(file, content="a\nb\n")
    file.write_text("a\nmine\n")
    assert "    -b\n    +mine" in conflict(file).problem().message
    for refused in ({"content": "c\n"}, {"state": "absent"}):
        with pytest.raises(LaunchError, match="has been changed"):
            write(file, **refused)
    ledger.CONSENT.keep.append(str(file))
    assert write(file, content="c\n") == write(file, state="absent") == []
    ledger.CONSENT.keep.clear()
    ledger.CONSENT.replace.append(str(file))
    write(file, content="c\n")
    assert backups() == ["a\nmine\n"] and conflict(file) is None


def test_an_edit_that_the_inventory_has_caught_up_with_is_ours_again(file):
    write(file, content="a\n")
    file.write_text("b\n")
    write(file, content="b\n")
    assert conflict(file) is None


def test_only_our_block_counts_in_the_sites_file(file):
    file.write_text("theirs")
    write(file, block="ours")
    file.write_text(f"more\n{file.read_text()}")
    assert conflict(file) is None
    file.write_text(file.read_text().replace("ours", "edited"))
    assert conflict(file).edited
    file.write_text(file.read_text().replace("edited", "ours"))
    write(file, block="")
    assert file.read_text() == "more\ntheirs" and backups() == []


def test_a_secret_is_neither_copied_nor_shown(file, tmp_path):
    write(file, secret_base64=base64.b64encode(b"hush-hush").decode(), mode="0600")
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hush" in path.read_bytes()] == [file]
    file.write_text("hush-hush-2")
    assert "hush" not in repr(conflict(file)).replace(str(file), "")


def test_what_our_package_brings_is_ours_and_what_was_there_before_it_is_not(file, tmp_path):
    theirs = tmp_path / "theirs.conf"
    theirs.write_text("theirs")
    with claiming([spec(file), spec(theirs), spec(tmp_path / "never")]):
        file.write_text("from the package")
    assert write(file, content="ours") and backups() == [] and conflict(theirs)
    assert list(ledger.Ledger.load().files) == [str(file)]


@pytest.mark.parametrize("step", range(4))
def test_a_write_that_is_cut_off_at_any_step_raises_no_question_and_loses_no_original(file, monkeypatch, step):
    file.write_text("theirs\n")
    ledger.CONSENT.replace.append(str(file))
    real, done = system.replace_file, []

    def dying(path, *rest):
        real(path, *rest)
        done.append(path)
        if len(done) > step:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(system, "replace_file", dying)
        patch.setattr(managed_files, "replace_file", dying)
        write(file, content="ours\n")
    # Until the ledger has it, the file is still the site's.
    ledger.CONSENT.replace[:] = [] if step else [str(file)]
    write(file, content="ours\n")
    assert file.read_text() == "ours\n" and conflict(file) is None
    apply(removal(str(file)))
    assert file.read_text() == "theirs\n"


def test_a_damaged_ledger_is_not_taken_for_an_empty_one(file):
    write(file, content="a\n")
    (ledger.folder() / "ledger.json").write_text("{")
    with pytest.raises(LaunchError, match="is damaged"):
        write(file, content="b\n")


def surveyed(record, *parts):
    found = facts(slurm={"slurmd": True}, jobs_rely_on=survey.what_jobs_rely_on(record))
    return {"a": {"facts": found, "parts": parts, "settings": {"slurm_enabled": False}}}


@pytest.mark.parametrize(
    ("record", "lost"),
    [
        (ledger.Ledger(services={"opensmd": {"enabled": False, "active": False}}), "the subnet manager"),
        (ledger.Ledger(packages={"libibverbs1": "rdma"}), "the verbs libraries"),
        (ledger.Ledger(packages={"pciutils": "rdma"}, services={"opensm": {"enabled": False, "active": True}}), None),
    ],
)
def test_uninstall_asks_for_an_empty_queue_where_jobs_would_lose_the_fabric(record, lost):
    guard = what_jobs_would_lose("uninstall", surveyed(record, "compute"), "", {})
    assert guard.get("fatal_change") == (lost and f"{lost} would be removed")


@pytest.mark.parametrize(
    ("playbook", "managers", "refused"),
    [("decommission", ["a"], True), ("decommission", ["a", "b"], False), ("uninstall", ["a"], True)],
)
def test_the_other_hosts_are_not_left_without_a_subnet_manager(playbook, managers, refused):
    record = ledger.Ledger(services={"opensm": {"enabled": False, "active": False}})
    groups = {"compute": ["a", "b"], "subnet_manager": managers}
    assert bool(list(leaving_problems(playbook, surveyed(record, "subnet_manager"), groups, ["a"]))) == refused


def test_uninstall_purges_no_package_whose_settings_the_site_may_have_added_to(file, monkeypatch):
    purged = []
    manager = SimpleNamespace(remove=lambda names, purge: purged.extend(names if purge else []) or [])
    monkeypatch.setattr(uninstall, "package_manager", lambda sources: manager)
    packages = {"nfs-kernel-server": "nfs-server", "chrony": "time", "opensm": "opensm", "pciutils": "rdma"}
    uninstall._remove_packages(ledger.Ledger(packages=packages), SimpleNamespace(result={}))
    assert purged == ["pciutils"]
