"""The commands that need no job file, and the text that they print."""

from rdma_launch.cli.views.terminal import finding_lines, print_lines, table
from rdma_launch.findings import Finding
from rdma_launch.kit import print_result, result_in


def test_the_probe_reads_nccls_own_files_as_a_job_does(launcher):
    (launcher.folder / "nccl.conf").write_text("NCCL_NET_PLUGIN=vendor\n")
    found = launcher.json("probe", env={"NCCL_CONF_FILE": str(launcher.folder / "nccl.conf")})
    assert found["fabric"] == "plugin"


def test_a_job_of_the_kits_own_is_checked_against_the_users_run_root(launcher):
    folder = launcher.folder
    (folder / "config/rdma-launch").mkdir(parents=True)
    (folder / "config/rdma-launch/defaults.yaml").write_text(f"run_root: {folder}/elsewhere\n")
    (folder / "bin/sbatch").write_text("#!/bin/sh\nexit 1\n")
    (folder / "bin/sbatch").chmod(0o755)
    done = launcher("bench", "reward", "--transports=ucx", expect=1, env={"XDG_CONFIG_HOME": str(folder / "config")})
    assert f"may not see the run folder: {folder}/elsewhere " in done.stderr


def test_no_view_passes_control_codes_on(capsys):
    text = "a\x1b[2Jb\u202ec"
    print_lines([*table(["NAME"], [[text]]), *finding_lines(Finding(text, text, id="id"))])
    assert capsys.readouterr().out == "NAME\na [2Jb c\n\nerror: a [2Jb c [id]\n  fix: a [2Jb c\n"


def test_a_result_counts_only_when_it_is_whole(capsys):
    print_result({"gbps": 1.5})
    line = capsys.readouterr().out
    assert result_in(f"before\n{line}after\n") == {"gbps": 1.5}
    assert result_in(line[:-4]) is None
    assert result_in("nothing\n") is None
