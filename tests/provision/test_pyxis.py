import os
import random
import subprocess

import pytest
from ansible_collections.rdma_launch.cluster.plugins.module_utils.managed_files import with_block
from ansible_collections.rdma_launch.cluster.plugins.module_utils.pyxis import enroot_settings, stack_lines


def as_enroot_reads(text):
    """enroot checks the file's syntax, splits each line at its first blank, and evaluates the value."""
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    pairs = [line.split(" ", 1) for line in text.splitlines() if not line.startswith("#")]
    command = ["bash", "-euc", 'printf %s "$(eval echo "$0")"']
    return {key: subprocess.run([*command, value], capture_output=True, text=True).stdout for key, value in pairs}


@pytest.mark.parametrize("seed", range(10))
def test_each_user_gets_a_private_folder_whatever_its_name(tmp_path, seed):
    folder = tmp_path / "".join(random.Random(seed).choices("ab'\"$`;&()#=-", k=8))
    folder.mkdir()
    own = folder / str(os.geteuid())
    assert as_enroot_reads(enroot_settings(str(folder), compute=True)) == {
        "ENROOT_RUNTIME_PATH": f"{own}/run",
        "ENROOT_DATA_PATH": f"{own}/data",
    }
    assert own.stat().st_mode & 0o777 == 0o700


def test_a_login_hosts_containers_stay_in_the_home_folder(tmp_path):
    assert list(as_enroot_reads(enroot_settings(str(tmp_path), compute=False))) == ["ENROOT_RUNTIME_PATH"]


def test_a_link_in_the_users_place_is_not_followed(tmp_path):
    (tmp_path / str(os.geteuid())).symlink_to(tmp_path)
    assert set(as_enroot_reads(enroot_settings(str(tmp_path), compute=True)).values()) == {""}


@pytest.mark.parametrize("seed", range(10))
def test_the_sites_plugins_are_found_through_includes_and_ours_is_not(tmp_path, seed):
    chance = random.Random(seed)
    noise = ["", "# required hidden.so", "include", " \t", "include missing/*.conf"]
    plugins = [f"/lib/{number}.so" for number in range(chance.randint(1, 6))]
    for number, plugin in enumerate(plugins):
        kind, blank = chance.choice(["required", "optional"]), chance.choice([" ", "\t", "  "])
        following = chance.choice([f"{number + 1}.conf", f"{tmp_path}/{number + 1}.c*"])
        lines = [*chance.sample(noise, 3), f"{kind}{blank}{plugin}{blank}a=b # why", f"include{blank}{following}"]
        (tmp_path / f"{number}.conf").write_text(with_block("\n".join(lines), "required ours.so"))
    assert [name for kind, name in stack_lines(tmp_path / "0.conf") if kind == "plugin"] == plugins


def test_a_file_that_includes_itself_is_read_to_an_end(tmp_path):
    (tmp_path / "a.conf").write_text("include a.conf\n")
    assert {kind for kind, _ in stack_lines(tmp_path / "a.conf")} == {"include"}
