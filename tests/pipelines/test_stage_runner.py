from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from lm_eval_tcr import TcrError
from lm_eval_tcr.pipelines import stage_runner
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.storage.measurements import Measured


def test_a_unit_is_computed_once_and_read_as_its_type(tmp_path):
    work, stored = StageRunner(tmp_path, "fit"), [Measured(value=0.5, ci=None)]
    assert work.compute_once("a/b", lambda: stored, list[Measured]) == stored
    assert work.compute_once("a/b", pytest.fail, list) == [{"value": 0.5, "ci": None}]


def test_processes_take_the_missing_units_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(stage_runner, "_POLL_SECONDS", 0.01)
    monkeypatch.setenv("WORLD_SIZE", "2")
    runners = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        runners.append(StageRunner(tmp_path, "fit"))
    runners[0].write("2", "earlier")

    def run(work):
        units = ((str(number), partial(int, work.rank)) for number in range(5))
        return [work.read(name, object) for name in work.compute_shared("Counting", units)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, runners)) == 2 * [[0, 1, "earlier", 1, 0]]


@pytest.mark.parametrize("content", [b'{"value": 0.', b'{"value": "high", "ci": null}', b"[]"])
def test_a_damaged_unit_is_named(tmp_path, content):
    work = StageRunner(tmp_path, "fit")
    work.write("unit", {})
    work.file("unit").write_bytes(content)
    with pytest.raises(TcrError, match=r"unit\.json is damaged\. Delete it"):
        work.compute_once("unit", pytest.fail, Measured)


def test_damaged_tensors_name_the_file_that_marks_them_as_done(tmp_path):
    work = StageRunner(tmp_path, "fit")
    work.write_tensors("unit", {"votes": torch.ones(2)})
    work.write("unit", [])
    work.tensor_file("unit").write_bytes(b"cut")
    with pytest.raises(TcrError, match=r"safetensors is damaged\. Delete .*unit\.json"):
        work.read_tensors("unit")


def test_a_folder_resumes_only_with_its_settings_and_its_format(llama, tmp_path):
    work = StageRunner(tmp_path, "fit")
    work.start_or_resume({"ids": (1, 2), "multiturn": False}, llama)
    work.start_or_resume({"ids": (1, 2), "multiturn": False}, llama)
    with pytest.raises(TcrError, match="multiturn: False, not None"):
        work.start_or_resume({"ids": (1, 2)}, llama)
    work.write("fit", work.read("fit", dict) | {"format": 2})
    with pytest.raises(TcrError, match="not a work folder of format 1"):
        work.start_or_resume({"ids": (1, 2), "multiturn": False}, llama)


def test_a_prompt_option_that_was_recorded_as_null_stands_for_its_default(llama, tmp_path):
    work = StageRunner(tmp_path, "fit")
    work.write("fit", {"format": 1, "settings": {"chat": None, "system": None}})
    work.start_or_resume({"chat": False, "system": ""}, llama)
    with pytest.raises(TcrError, match="chat: None, not True"):
        work.start_or_resume({"chat": True, "system": ""}, llama)


def test_a_generation_setting_that_was_recorded_as_null_was_not_given(llama, tmp_path):
    work = StageRunner(tmp_path, "fit")
    work.write("fit", {"format": 1, "settings": {"gen_kwargs": {"top_k": None, "top_p": 0.9}}})
    work.start_or_resume({"gen_kwargs": {"top_p": 0.9}}, llama)
    with pytest.raises(TcrError, match="gen_kwargs"):
        work.start_or_resume({"gen_kwargs": {"top_k": 5, "top_p": 0.9}}, llama)
