import pytest


@pytest.fixture(autouse=True)
def _no_survey_of_the_machine(monkeypatch):
    """lm-eval ends each run by listing installed packages and devices, which takes seconds."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
