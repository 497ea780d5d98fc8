"""What stops a mount or an export, on made-up root folders."""

import random

import pytest
from ansible_collections.rdma_launch.cluster.plugins.module_utils.shared_folder import listed_paths, shared_folder_facts
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.shared_folder import (
    mount_options,
    remount_commands,
    shared_folder_problems,
)

MOUNTS, UNIT, OURS = "proc/self/mountinfo", "etc/systemd/system/srv-shared.mount", "etc/exports.d/rdma-launch.exports"


def mounted(kind, source, at="/srv/shared", flags="rw,relatime"):
    return f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n36 1 0:50 / {at} {flags} shared:7 - {kind} {source} rw,vers=4.2\n"


def survey(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return shared_folder_facts("/srv/shared", root)


def problems(root, files, group, source=None):
    settings = {"shared_folder_path": "/srv/shared", "shared_folder_source": source}
    return " ".join(it.message for it in shared_folder_problems(settings, [group], survey(root, files)))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, None),
        ({"srv/shared/.thesis": ""}, "holds files"),
        ({"srv/shared": ""}, "holds files"),
        ({"srv/shared/thesis": "", UNIT: ""}, "holds files"),
        ({MOUNTS: mounted("lustre", "mds@o2ib:/fs")}, "mds@o2ib:/fs (lustre) is mounted"),
        ({MOUNTS: mounted("xfs", "/dev/sdb"), UNIT: ""}, "/dev/sdb (xfs) is mounted"),
        ({MOUNTS: mounted("nfs4", "other:/x")}, "other:/x (nfs4) is mounted"),
        ({MOUNTS: mounted("nfs4", "filer:/x"), "srv/shared/thesis": ""}, None),
        ({MOUNTS: mounted("nfs4", "earlier:/x"), "srv/shared/thesis": "", UNIT: ""}, None),
        ({"etc/fstab": "filer:/x /srv/shared/ nfs ro 0 0"}, "/etc/fstab mounts"),
        ({"etc/fstab": "#filer:/x /srv/shared nfs ro 0 0"}, None),
    ],
)
def test_a_mount_hides_nothing(tmp_path, files, words):
    found = problems(tmp_path, files, "compute", "filer:/x")
    assert words in found if words else not found


def test_a_link_is_no_mount_point(tmp_path):
    (tmp_path / "srv").symlink_to("data")
    assert "leads to /data/shared" in problems(tmp_path, {}, "compute")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"srv/shared/thesis": "", MOUNTS: mounted("xfs", "/dev/sdb")}, None),
        ({"etc/exports": "/srv/shared *(ro)"}, "export of /srv/shared"),
        ({"etc/exports.d/site.exports": "/srv *(sec=krb5)"}, "export of /srv"),
        ({"etc/exports": "/srv/shared/private a(rw)"}, "export of /srv/shared/private"),
        ({"etc/exports": "/srv *(ro)", MOUNTS: mounted("xfs", "/dev/sdb")}, None),
        ({"etc/exports": "/srv/shared2 *(ro)\n# /srv/shared *(ro)", "var/lib/nfs/etab": "/srv/shared2\t*(ro)"}, None),
        ({"etc/exports": "/srv *(ro)", OURS: "/srv/shared 10.0.0.0/24(rw)"}, None),
        ({"var/lib/nfs/etab": "/scratch\t*(rw)"}, "exports /scratch by hand"),
    ],
)
def test_an_export_overrides_none_of_the_sites(tmp_path, files, words):
    found = problems(tmp_path, files, "controller")
    assert words in found if words else not found


@pytest.mark.parametrize("seed", range(20))
def test_an_exports_file_gives_its_paths_however_they_are_written(seed):
    chance = random.Random(seed)
    paths = ["/" + "".join(chance.choices("ab -_é(", k=chance.randrange(1, 9))) for _ in range(5)]
    lines = [
        chance.choice(["", " ", '# /not "this\n', "\n"])
        + chance.choice([f'"{path}"', path.replace(" ", "\\040")])
        + chance.choice([" ", "\t", " \\\n  "])
        + chance.choice(["*(ro)", "a(rw) \\\n b(ro)", "-ro a # /nor this"])
        for path in paths
    ]
    assert listed_paths("\n".join(lines)) == paths


def test_the_safe_flags_are_added_unless_the_inventory_speaks_of_them():
    assert mount_options("hard,vers=4.2") == "hard,vers=4.2,nosuid,nodev"
    assert mount_options("suid,_netdev") == "suid,_netdev,nodev"
    assert mount_options("nosuid,dev") == "nosuid,dev"


def test_a_live_mount_gains_the_flags_and_loses_none(tmp_path):
    def commands(options, **mount):
        found = survey(tmp_path, {MOUNTS: mounted("nfs4", "filer:/x", **mount)})
        return [" ".join(it) for it in remount_commands(found, "/srv/shared", mount_options(options))]

    assert commands("hard", flags="ro,noexec") == ["mount -o remount,bind,ro,noexec,nosuid,nodev /srv/shared"]
    assert commands("hard", flags="rw,nosuid,nodev") == commands("suid,dev") == commands("hard", at="/other") == []
