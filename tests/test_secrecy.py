"""What a secret is, and what is none."""

import json
import shlex
import subprocess

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st

from rdma_launch.util.secrets import (
    CARRIER_PREFIX,
    Redactor,
    excerpt,
    find_secrets,
    is_secret,
    mark,
    restored,
    restored_by_bash,
    secrets_among,
)
from support.places import ROOT
from support.texts import TEXT

VALUE = "k3y-0123456789"
HYDRA = OverridesParser.create()


@pytest.mark.parametrize(
    "name",
    [
        *("HF_TOKEN", "PGPASSWORD", "OPENAI_KEY", "GITHUB_PAT", "REDIS_PASS", "AWS_ACCESS_KEY_ID", "SLURM_JWT"),
        *("OPENAI_API_KEY_2", "HF_TOKEN_WRITE", "SECRET_KEY_BASE", "MYSQL_PWD", "--api-key", "clientSecret"),
        *("+judge.headers.Authorization", "headers.X-Api-Key", "api_keys.judge", "Cookie"),
    ],
)
def test_names_of_secrets(name):
    assert is_secret(name, VALUE)


@pytest.mark.parametrize(
    "value", ["swordfish", "12345678", "two words", "$3cret!", "/JalrXUtnFEMI/K7MDENG+bPxRfiCYzQ4mPLeKeY"]
)
def test_a_password_may_look_like_anything(value):
    assert is_secret("DB_PASSWORD", value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_token", "100000000"),
        ("--max-tokens", "12345678"),
        ("PROMPT_KEY", "prompt"),
        ("data.reward_fn_key", "data_source"),
        ("BEST_KEY", "val-core/gsm8k/acc/mean@1"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("tokenizer", "Qwen/Qwen2.5-7B-Instruct"),
        ("HF_TOKEN_PATH", "/home/me/.cache/token0123456789"),
        ("JUDGE_TOKEN", "secrets/judge.txt"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "~/service.json"),
        ("USE_AUTH", "1"),
        ("RAY_AUTH_MODE", "token"),
        ("OPENAI_API_KEY", "EMPTY"),
        ("api_key", "${oc.env:JUDGE_KEY}"),
        ("api_key", "OPENAI_API_KEY"),
        ("Authorization", "Bearer $JUDGE_KEY"),
        ("pad_token", "endoftext"),
        ("turn_token", "<|im_end|>"),
        ("bypass", "everything"),
        ("SSH_KEY_NAME", "prod20240101x"),
        ("PWD", "/srv/project"),
    ],
)
def test_what_is_none(name, value):
    assert find_secrets(value, name) == []


@pytest.mark.parametrize(
    "text",
    [
        "export JUDGE_API_KEY=§; train",
        "--export=ALL,HF_TOKEN=§,LR=1",
        "python judge.py --api-key § --port 1",
        "{'Authorization': 'Bearer §', 'Accept': 'json'}",
        'curl -H "Authorization: Basic §" host',
        '{"error": "{\\"api_key\\": \\"§\\"}"}',
        "+reward.reward_kwargs.password='§'",
        "401 for https://host/v1?key=§&model=a",
        "https://me:§@host/x redis://:§@host",
        "x-api-key: §",
        "sent Bearer § to the judge",
    ],
)
def test_a_text_gives_its_secret_away(text):
    assert Redactor().text(text.replace("§", VALUE)) == text.replace("§", "(hidden)")


@pytest.mark.parametrize("secret", ["hf_" + "a" * 34, "sk-proj-" + "aB3" * 9, "AKIA" + "A1" * 8, "ghp_" + "z" * 36])
def test_a_token_is_known_by_its_shape(secret):
    assert Redactor().text(f"got {secret}.") == "got (hidden)."


@pytest.mark.parametrize(
    "text",
    [
        "step:3 - perf/total_num_tokens:123456789 - val/pass@1:0.5 - chi2_token:1.1920928955078125e-07",
        "SyntaxError: invalid token: expected",
        "client = OpenAI(api_key=config.api_key, token=os.environ['HF_TOKEN'])",
        'export HF_TOKEN=$(cat ~/token) WANDB_API_KEY="$MINE" A_TOKEN=`cat b`',
        "https://host:8000/a@b docker://ubuntu:22.04@sha256:0123 https://me:${WORD}@host",
        '{"url":"http://host:8000","owner":"a@b"}',
        "/runs/sk-learn-baseline-with-long-name",
        "'eos_token': '<|im_end|>', 'prompt_key': 'question', KeyError: 'HF_TOKEN'",
        "HF_TOKEN=(hidden) https://me:(hidden)@host --api-key '<not stored: A>'",
    ],
)
def test_other_text_stays_as_it_is(text):
    assert Redactor().text(text) == text


def test_real_logs_stay_as_they_are():
    lines = [line for log in ROOT.glob("tests/diagnose/logs/*.log") for line in log.read_text().splitlines()]
    assert len(lines) > 1000 and [line for line in lines if find_secrets(line)] == []


def test_a_known_value_is_hidden_in_each_form_that_a_program_prints():
    secret = 'p@ss "w0rd"'
    redactor = Redactor(secrets_among([("A_PASSWORD", secret), ("Authorization", "Bearer abcdefghi")]))
    printed = f"{secret} {json.dumps(secret)} p%40ss%20%22w0rd%22 abcdefghi"
    assert redactor.text(printed) == '(hidden) "(hidden)" (hidden) (hidden)'


def test_a_short_secret_does_not_blank_the_text_around_it():
    text = "step 1: a reward of 1, in pretraining"
    assert Redactor(["1", "a", "reward", "training"]).text(text) == text


@given(st.integers(0, 60), st.integers(0, 60))
def test_an_excerpt_holds_a_secret_whole_or_not_at_all(start, length):
    words = excerpt("the key is ZYXWVUTSRQ and it was refused at the door", start, start + length + 12).split()
    assert [word for word in words if not word.islower()] in ([], ["ZYXWVUTSRQ"])


@given(TEXT)
@settings(max_examples=40)
def test_a_withheld_secret_comes_back_as_it_was_for_hydra_and_for_bash(secret):
    environ = {f"{CARRIER_PREFIX}A": secret}
    for after in ("", " z"):
        override = restored(f"k='a {mark('A')}{after}'", environ, in_hydras_quotes=True)
        assert HYDRA.parse_override(override).value() == f"a {secret}{after}"
    script = f"printf %s {restored_by_bash(shlex.quote('a ' + mark('A')))}"
    assert subprocess.check_output(["bash", "-c", script], env=environ) == f"a {secret}".encode()
