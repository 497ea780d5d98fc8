"""What a user's own program does before its imports."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.agent.preload.imports import Imported
from rdma_launch.agent.preload.program import why_unfit

IMPORTED = Imported({}, {}, {"HF_HOME": "datasets"})
SETS = "os.environ['HF_HOME'] = '/x'"


@pytest.fixture
def reason(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def of(program, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return why_unfit(program, IMPORTED)

    return of


@pytest.mark.parametrize(
    ("code", "why"),
    [
        (SETS, "main.py:1 sets HF_HOME, which is read as datasets is imported"),
        (f"import verl\n{SETS}", "main.py:2 sets HF_HOME"),
        ("os.environ.setdefault('MKL_DYNAMIC', '0')", "sets MKL_DYNAMIC, which a library may read"),
        ("del os.environ['HF_HOME']", "sets HF_HOME"),
        ("for name in NAMES:\n    os.environ[name] = '1'", "main.py:2 sets variables"),
        ("from dotenv import load_dotenv\nload_dotenv()", "sets variables"),
        ("sys.path.insert(0, 'vendored')", "changes where the libraries are found"),
        (f"def main():\n    {SETS}\n    import torch\nif __name__ == '__main__':\n    main()", "main.py:2 sets"),
        ("def broken(", "cannot be read"),
    ],
)
@pytest.mark.parametrize("program", ["main", "main.py"])
def test_what_would_come_too_late_is_named(reason, program, code, why):
    assert why in reason(program, {"main.py": code})


@pytest.mark.parametrize(
    "code",
    [
        "os.environ['NCCL_DEBUG'] = 'WARN'\nimport verl",
        "print(os.environ['HF_HOME'], os.environ.get('HF_HOME'))",
        "sys.path.append('more')",
        f"def never_called():\n    {SETS}",
        "from verl.trainer import main_ppo\nos.environ['MINE'] = '1'\nsys.path.insert(0, '.')",
        "import verl\ndef main():\n    os.environ['PYTHONHASHSEED'] = '1'\nmain()",
        "import not_installed.at_all",
    ],
)
def test_what_does_no_harm_passes(reason, code):
    assert reason("main", {"main.py": code}) is None


@pytest.mark.parametrize(
    "files",
    [
        {"mine/deep/main/__main__.py": SETS},
        {"mine/__init__.py": SETS, "mine/deep/main.py": ""},
        {"mine/deep/main.py": "from .. import settings", "mine/settings.py": SETS},
        {"mine/deep/main.py": "import settings", "settings.py": SETS},
        {"mine/deep/main.py": "from mine.env import load\nload()", "mine/env.py": f"def load():\n    {SETS}"},
    ],
)
def test_the_programs_own_modules_are_followed(reason, files):
    assert "sets HF_HOME" in reason("mine.deep.main", files)


def test_a_file_beside_the_program_may_take_a_librarys_place(reason):
    assert "pytest.py beside" in reason("there/main.py", {"there/main.py": "", "there/pytest.py": ""})


WORDS = "import from . as def ( ) [ ] : = , \n os environ update putenv main verl 'HF_HOME' * \0 \xff"


@given(st.lists(st.sampled_from(WORDS.split(" ")), max_size=12))
def test_any_source_gets_an_answer(tmp_path_factory, words):
    file = tmp_path_factory.getbasetemp() / "drawn/main.py"
    file.parent.mkdir(exist_ok=True)
    file.write_text(" ".join(words))
    assert isinstance(why_unfit(str(file), IMPORTED), str | None)
