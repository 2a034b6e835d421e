"""The models of the pipelines' files hold all that a release wrote, and add nothing."""

import json
from pathlib import Path

import pytest

from lm_eval_tcr import TcrError
from lm_eval_tcr.storage.baselines import BaselineFile
from lm_eval_tcr.storage.fits import FitFile
from lm_eval_tcr.storage.inspections import InspectionFile

RELEASED = Path(__file__).parents[1] / "released" / "2488a50" / "finished"
FOLDERS = {
    "fit": FitFile,
    "inspection": InspectionFile,
    "lofit": BaselineFile,
    "exp1": BaselineFile,
}


@pytest.mark.parametrize(("folder", "model"), FOLDERS.items())
def test_a_released_file_is_written_back_as_it_was(folder, model):
    path = RELEASED / folder / model.NAME
    assert json.loads(model.read(path).to_bytes()) == json.loads(path.read_bytes())


@pytest.mark.parametrize(("folder", "model"), FOLDERS.items())
def test_a_missing_part_or_a_later_format_is_named(folder, model):
    data = json.loads((RELEASED / folder / model.NAME).read_bytes())
    with pytest.raises(TcrError, match="has format 2"):
        model.from_json(data | {"format": 2})
    del data["plan"]
    with pytest.raises(TcrError, match="`plan` is missing"):
        model.from_json(data)
