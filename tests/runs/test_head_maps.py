import json
import shutil

import pytest

from lm_eval_tcr import TcrError
from lm_eval_tcr.runs.head_maps import FitScans, read_head_maps, read_runs_and_head_maps
from tests.released.public import RELEASES
from tests.reporting.written_runs import configure

FINISHED = RELEASES[0] / "finished"


@pytest.mark.parametrize("refitted", [False, True])
def test_a_run_brings_the_maps_of_its_bundle_unless_that_was_fitted_again(tmp_path, refitted):
    run, fit = shutil.copytree(FINISHED / "logs/tcr", tmp_path / "run"), FINISHED / "fit"
    heads = "3:3" if refitted else json.loads((fit / "bundle.json").read_bytes())["heads"]
    configure(run, model_args={}, tcr={"mode": "tcr", "bundle": str(fit), "heads": heads})
    (read,), maps = read_runs_and_head_maps([run])
    assert [type(scans) for scans in maps] == ([] if refitted else [FitScans])
    assert any("fitted again" in notice for notice in read.notices) is refitted


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 2}, "has format 2"), ({"roles": None}, "roles")]
)
def test_an_inspection_that_cannot_be_read_names_the_cause(tmp_path, change, message):
    stored = json.loads((FINISHED / "inspection/inspection.json").read_bytes())
    (tmp_path / "inspection.json").write_text(json.dumps(stored | change), "utf-8")
    with pytest.raises(TcrError, match=message):
        read_head_maps(tmp_path)
