import pytest

from tests.reporting.written_runs import MARKUP, failing, report, write_run


@pytest.fixture(scope="session")
def two_runs(tmp_path_factory):
    root, tasks = tmp_path_factory.mktemp("report"), ("objc_3", "objc_4")
    first = write_run(root / "<b>=$a_$", lambda d: f"{MARKUP}\n{failing(range(6))(d)}", tasks)
    second = write_run(root / "second", failing({0, 7}, hop=3), tasks)
    report(first, second, "--out", root / "page.html", "--export", root / "files")
    return root
