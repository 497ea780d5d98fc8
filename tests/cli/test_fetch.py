"""Against a server on loopback, which answers as the Hub does."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rdma_launch.job.checks.room import room_problems
from rdma_launch.job.load import load_job
from rdma_launch.site_file import Site

COMMIT = "c" * 40
MODEL = {"config.json": b"{}", "model.safetensors": b"weights"}
INFO = {"id": "org/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in MODEL]}
TREE = [{"type": "file", "path": name, "size": len(data), "oid": "0" * 40} for name, data in MODEL.items()]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append((path, self.headers["Authorization"]))
        if path.startswith(("/api/models/org/tiny", "/api/datasets/org/set")):
            body = json.dumps(TREE if "/tree/" in path else INFO).encode()
        else:
            body = {**MODEL, "train.parquet": b"rows", "test.parquet": b"more", "cut.parquet": b"ro"}.get(
                path.split("/")[-1]
            )
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", len(body or "") + 2 * ("cut" in path))
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.wfile.write(body if body and self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(launcher):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        launcher.env = {name: it for name, it in launcher.env.items() if not name.lower().endswith("_proxy")}
        launcher.env.update(HF_ENDPOINT=server.url, HF_HUB_DISABLE_TELEMETRY="1", HF_TOKEN="s3cret")
        yield server
        server.shutdown()


@pytest.mark.verl
def test_an_offline_job_passes_check_once_it_is_fetched(launcher, hub):
    data = {"train_files": [f"{hub.url}/a/train.parquet"], "val_files": "hf://datasets/org/set/test.parquet"}
    launcher.job(
        verl={"actor_rollout_ref.model.path": "org/tiny", "data": data}, env={"HF_HOME": "hf", "HF_HUB_OFFLINE": 1}
    )
    said = launcher("check", "job.yaml", "--set", "python=/absent", expect=1).stderr
    assert f"org/tiny is not in {launcher.folder}/hf/hub" in said and said.count("this data is not fetched") == 2
    items = launcher.json("fetch", "job.yaml")["items"]
    assert [(it["kind"], it["state"]) for it in items] == [
        ("model", "fetched"),
        ("data", "fetched"),
        ("data", "fetched"),
    ]
    snapshot = launcher.folder / f"hf/hub/models--org--tiny/snapshots/{COMMIT}"
    assert sorted(path.name for path in snapshot.iterdir()) == ["config.json", "model.safetensors"]
    assert {token for path, token in hub.asked if "tiny" in path} == {"Bearer s3cret"}
    assert ("/a/train.parquet", None) in hub.asked
    hub.asked.clear()
    assert launcher("fetch", "job.yaml").stdout.count("present") == 3 and not hub.asked
    assert f"data.train_files=['{items[1]['path']}']" in launcher.json("render", "job.yaml")["command"]
    assert "are offline" not in launcher("check", "job.yaml", "--set", "python=/absent").stderr
    (snapshot / "model.safetensors").resolve().unlink()
    assert "org/tiny is not in" in launcher("check", "job.yaml", "--set", "python=/absent", expect=1).stderr


def test_a_failed_download_leaves_nothing_and_stops_no_other(launcher, hub):
    urls = [f"{hub.url}/{name}.parquet?key=s3cret" for name in ("cut", "absent", "train")]
    done = launcher("fetch", launcher.job(verl={"data.train_files": urls}), expect=1)
    assert "2 bytes before the end" in done.stderr and "404" in done.stderr and "s3cret" not in done.stderr
    assert [path.read_bytes() for path in launcher.folder.glob("cache/rdma-launch/data/*")] == [b"rows"]


@pytest.mark.parametrize(
    ("program", "runtime", "words"),
    [
        ("apptainer", "apptainer", "pull docker://reg.example/a/b:1"),
        ("enroot", "pyxis", "import --output docker://reg.example#a/b:1"),
    ],
)
def test_an_image_is_pulled_by_its_runtime(launcher, program, runtime, words):
    launcher.job(command=["a"], container={"image": "reg.example/a/b:1", "runtime": runtime})
    assert f"this host has no {program}" in launcher("fetch", "job.yaml", expect=1).stderr
    stand_in = launcher.folder / "bin" / program
    stand_in.write_text('#!/bin/bash\necho "${@:1:$#-2} ${@: -1}" > "${@: -2:1}"\n')
    stand_in.chmod(0o755)
    path = launcher.json("fetch", "job.yaml")["items"][0]["path"]
    assert (launcher.folder / path).read_text() == f"{words}\n"
    assert load_job(launcher.folder / "job.yaml").job.container.image == path


def test_a_recipes_data_is_prepared(launcher):
    launcher("init", "--recipe", "smollm-gsm8k")
    script = launcher.folder / "prepare_data.py"
    making = "import os, sys; os.makedirs(f'data/{sys.argv[1]}'); open(f'data/{sys.argv[1]}/test.parquet', 'w')"
    first_line = script.read_text().partition("\n")[0]
    script.write_text(making)
    assert launcher.json("fetch", "job.yaml")["items"] == []
    script.write_text(f'{first_line}\n"""\n{making}')
    (launcher.folder / "datasets.py").touch()
    assert [(it["name"], it["state"]) for it in launcher.json("fetch", "job.yaml")["items"]] == [
        ("gsm8k-one-shot", "fetched")
    ]


def test_a_recipes_script_never_replaces_data_of_the_users_own(launcher):
    launcher("init", "--recipe", "smollm-gsm8k")
    script, data = launcher.folder / "prepare_data.py", launcher.folder / "data/gsm8k-one-shot"
    making = f"for split in ('train', 'test'): open(f'{data}/{{split}}.parquet', 'w').write('made')"
    script.write_text(script.read_text().partition("\n")[0] + f'\n"""\n{making}')
    (launcher.folder / "datasets.py").touch()
    data.mkdir(parents=True)
    launcher("fetch", "job.yaml")
    assert launcher.json("fetch", "job.yaml", "--refresh")["items"][0]["state"] == "fetched"
    (data / "train.parquet").write_text("filtered by hand")
    (data / "test.parquet").unlink()
    assert "would replace" in launcher("fetch", "job.yaml", expect=1).stderr
    assert (data / "train.parquet").read_text() == "filtered by hand"


@pytest.mark.parametrize(
    ("keys", "runs", "free_gb", "found"),
    [
        ("verl: {PATH: Q/Q-7B, trainer.save_freq: -1}", 1, 1, None),
        ("verl: {PATH: Q/Q-7B}", 1, 83, "warning: 1 checkpoint(s) of about 84.0 GB"),
        ("retries: 1\nverl: {PATH: Q/Q-7B}", 1, 253, None),
        ("retries: 1\nverl: {PATH: Q/Q-7B}", 1, 251, "warning: 3 checkpoint(s) of about 84.0 GB"),
        ("retries: 1\nverl: {PATH: Q/Q-7B}", 4, 253, "warning: 12 checkpoint(s)"),
        ("retries: 1\nrunner: torchrun\nverl: {model.path: Q/Q-7B}", 1, 100, "fewer with `trainer.max_ckpt_to_keep`"),
        (
            "retries: 1\nverl: {PATH: Q/Q-7B, critic.model.path: Q/Q-0.5B}",
            1,
            13,
            "error: 3 checkpoint(s) of about 90.0 GB",
        ),
        (
            "verl: {PATH: ./m, trainer: {save_freq: 2, total_training_steps: 9}}",
            1,
            0.01,
            "warning: 5 checkpoint(s) of about 6.0 MB",
        ),
    ],
)
def test_room_for_checkpoints(tmp_path, monkeypatch, keys, runs, free_gb, found):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text('{"dtype": "bfloat16"}')
    (tmp_path / "m/model.safetensors").write_bytes(bytes(10**6))
    (tmp_path / "job.yaml").write_text("name: x\n" + keys.replace("PATH", "actor_rollout_ref.model.path"))
    usage = shutil.disk_usage(tmp_path)._replace(free=int(free_gb * 1e9))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    problems = list(map(str, room_problems(load_job(tmp_path / "job.yaml"), Site(), tmp_path / "runs", runs)))
    assert [found in it for it in problems] == [True] if found else not problems
