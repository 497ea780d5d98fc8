"""What the roles write into other programs' files, and the keys that they read."""

import contextlib
import subprocess

import pytest
from ansible_collections.rdma_launch.cluster.plugins.module_utils.blocks import with_block, without_block
from ansible_collections.rdma_launch.cluster.plugins.module_utils.packages.manager import has_version
from ansible_collections.rdma_launch.cluster.plugins.module_utils.packages.signing_keys import split_keys, trusted_keys
from ansible_collections.rdma_launch.cluster.plugins.module_utils.rdma_launch.errors import LaunchError
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.claims import mount_unit
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.slurm_conf import slurm_pairs
from hypothesis import given
from hypothesis import strategies as st

from support.needs import needs
from support.vendor import Signer

LINES = st.lists(st.text(st.characters(exclude_characters="\n"), max_size=12)).map(
    lambda it: "".join(f"{x}\n" for x in it)
)


@given(LINES, LINES, LINES, LINES)
def test_our_block_comes_and_goes_and_the_rest_of_the_file_stays(before, after, first, second):
    written = with_block(before, first) + after
    rewritten = with_block(written, second)
    assert with_block(rewritten, second) == rewritten
    assert with_block(rewritten, "") == before + after


@given(LINES, st.text("ab 1.", max_size=5), LINES)
def test_a_file_is_as_it_was_once_our_block_is_out(lines, last_line, block):
    theirs = f"127.0.1.1 a\n{lines}{last_line}"
    assert without_block(with_block(theirs, block, r"127\.0\.1\.1\s"), unterminated=bool(last_line)) == theirs


def test_a_line_is_disabled_once():
    once = with_block("127.0.1.1 a\n127.0.1.10 b", "10.0.0.1 a", r"127\.0\.1\.1\s")
    assert once.startswith("# rdma-launch disabled: 127.0.1.1 a\n127.0.1.10 b\n# BEGIN")
    assert with_block(once, "10.0.0.1 a", r"127\.0\.1\.1\s") == once


def test_slurms_keys_are_overridden_in_any_case():
    ours = {"ReturnToService": 2, "MpiDefault": "none"}
    assert slurm_pairs(ours, {"returntoservice": 1, "MpiDefault": None, "A": True, "B": "x #y"}) == [
        "returntoservice=1",
        "A=YES",
        'B="x \\#y"',
    ]


@given(st.from_regex(r"(/[A-Za-z0-9_][A-Za-z0-9_.-]{0,5}){1,3}", fullmatch=True))
def test_a_mount_units_name_is_systemds(path):
    needs("systemd-escape")
    escaped = subprocess.run(["systemd-escape", "--path", "--suffix=mount", path], capture_output=True, text=True)
    assert mount_unit(path) == escaped.stdout.strip()


def test_a_version_is_matched_by_whole_numbers():
    assert has_version("3.2.3-019000", "3.2.3") and not has_version("3.2.30-1", "3.2.3") and not has_version(None, None)


def test_a_key_slipped_in_beside_the_pinned_one_is_not_trusted(tmp_path):
    needs("gpg")
    with contextlib.closing(Signer()) as vendor, contextlib.closing(Signer()) as other:
        for armour in ([], ["--armor"]):
            both = other.gpg(*armour, "--export") + vendor.gpg(*armour, "--export")
            (tmp_path / "kept.asc").write_text(trusted_keys(both, [vendor.fingerprint.lower()]))
            listing = vendor.gpg("--with-colons", "--show-keys", tmp_path / "kept.asc").decode()
            assert vendor.fingerprint in listing and other.fingerprint not in listing
        with pytest.raises(LaunchError, match=other.fingerprint):
            trusted_keys(other.gpg("--export"), [vendor.fingerprint])


ARMOUR = [b"-----BEGIN PGP PUBLIC KEY BLOCK-----\n", b"-----END PGP PUBLIC KEY BLOCK-----", b"\x99\0\1", b"\xc6"]


@given(st.lists(st.sampled_from(ARMOUR) | st.binary(max_size=6)).map(b"".join))
def test_rubbish_is_no_pinned_key(data):
    assert sum(map(len, split_keys(data).values())) <= len(data)
    with pytest.raises(LaunchError):
        trusted_keys(data, ["0" * 40])
