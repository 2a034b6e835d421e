"""tests/pipelines/test_reproduce.py compares the evaluator's runs with those of lm-eval."""

from lm_eval_tcr.harness.loaded_evaluator import loaded_commit


def test_the_commit_is_read_from_the_hubs_cache(tmp_path):
    commit, cached = "c0ffee" + "0" * 34, tmp_path / "models--some--model"
    for name, text in {"refs/main": commit, f"snapshots/{commit}/config.json": "{}"}.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text, encoding="ascii")
    for revision, expected in (("main", commit), (commit, commit), ("other", "")):
        assert loaded_commit("some/model", revision, {"cache_dir": tmp_path}) == expected
    assert loaded_commit(str(tmp_path), "main", {}) == ""
