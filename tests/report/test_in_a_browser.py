"""Every kind of page in headless Chromium."""

import pytest

from benchmarks.made_up import at, logged_steps, made_up_fabric_test, made_up_run, write_steps
from rdma_launch.run.folder import OUTPUT_LOG
from rdma_launch.run.sweep import Point, Sweep, point_folder
from rdma_launch.util.files import append_file
from support.browser import offline_browser

MARKUP = "</title></svg></pre>\"'><b id=x>{{ 7*7 }}</b><img src=a.png><script>console.log(1)</script>&amp;"
SIDEWAYS = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
OPEN_ALL = "document.querySelectorAll('details').forEach(it => it.open = true)"
# Of each plot, whether some of its data covers an area.
DRAWN = """[...document.querySelectorAll('figure svg')].map(svg =>
    [...svg.querySelectorAll('.series, .cells')].some(it => it.getBoundingClientRect().width > 0))"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with offline_browser(tmp_path_factory.mktemp("chromium")) as it:
        yield it


def test_a_page_that_misbehaves_is_noticed(browser, tmp_path):
    (tmp_path / "page.html").write_text("<img src=a.png><script>console.error('no')</script>")
    console, requests = browser.open(tmp_path / "page.html")
    assert console
    assert requests == [(tmp_path / "a.png").as_uri()]


@pytest.fixture
def marked_up(tmp_path, edit):
    """The arguments for each kind of page, with markup wherever text comes from outside."""
    run = made_up_run(tmp_path / "run", name=MARKUP, verl_overrides={"a.b": f"a.b={MARKUP}"})
    write_steps(run, ({**step, f"val-core/{MARKUP}": 0.5} for step in logged_steps(700)))
    append_file(run.attempt(1) / "gpu0001" / OUTPUT_LOG, f"{MARKUP}\n".encode())
    append_file(run.job_log, f"{MARKUP}\n".encode())
    finding = {"cause": "host-oom", "node": "gpu0001", "evidence": [MARKUP], "fix": MARKUP, "summary": MARKUP}
    edit(
        run.record, lambda record: record.update(state="failed", reason=MARKUP, diagnosis=[{**finding, "fatal": True}])
    )
    link = dict.fromkeys(["source", "source_port", "target_port", "problem", "detail"], MARKUP)
    test = made_up_fabric_test(tmp_path / "test", 4, links=[{**link, "target": "<b id=x>", "round": 0, "rail": 0}])
    sweep = tmp_path / "sweep"
    points = [Point(it, {MARKUP: MARKUP}, made_up_run(point_folder(sweep, it).path)) for it in range(3)]
    Sweep(sweep, MARKUP, at(0), points).write()
    return {
        "run": [run.path],
        "two runs": [run.path, "--compare", made_up_run(tmp_path / "tcp", used="tcp").path],
        "fabric test": [test.path],
        "two fabric tests": [test.path, "--compare", made_up_fabric_test(tmp_path / "other", 70, rails=3).path],
        "sweep": [sweep],
    }


def test_pages_are_silent_fit_a_phone_and_show_markup_as_text(browser, marked_up, report):
    for kind, arguments in marked_up.items():
        assert browser.open(report(*arguments).path) == ([], []), kind
        browser.evaluate(OPEN_ALL)
        assert browser.evaluate("document.querySelectorAll('#x, img, script').length") == 0, kind
        assert MARKUP in browser.evaluate("document.body.innerText"), kind
        assert any(
            MARKUP in it for it in browser.evaluate("[...document.querySelectorAll('svg')].map(it => it.textContent)")
        )
        assert set(browser.evaluate(DRAWN)) == {True}, kind
        for width in (1200, 360):
            browser.resize(width)
            assert browser.evaluate(SIDEWAYS) == 0, (kind, width)
