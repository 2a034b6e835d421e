import json

import pytest
from pydantic import TypeAdapter
from typer.testing import CliRunner

from lm_eval_tcr import Fit, TcrError, inspect_model
from lm_eval_tcr.analysis import scans
from lm_eval_tcr.cli.main import build_app
from lm_eval_tcr.pipelines.inspect import measures as inspect_measures
from lm_eval_tcr.pipelines.inspect import plan as inspect_plan
from lm_eval_tcr.reporting import inspection_view, page
from lm_eval_tcr.reporting.figures.style import rendered
from lm_eval_tcr.runs.head_maps import read_head_maps
from lm_eval_tcr.runtime.gates import parse_heads
from lm_eval_tcr.storage.inspections import FreshSolution, InspectionFile
from lm_eval_tcr.storage.sites import Site, Trajectory
from tests import oracles, tiny

OPTIONS = {"demonstrations": 0, "scan": "exact"}


@pytest.fixture(scope="module", autouse=True)
def _few_problems():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inspect_plan, "MOST_PROBLEMS", 16)
        yield


@pytest.fixture
def _no_drawing(monkeypatch):
    monkeypatch.setattr(inspection_view, "write_views", lambda *_: None)


@pytest.fixture(scope="module")
def out(tmp_path_factory, model, tokenizer):
    root = tmp_path_factory.mktemp("inspect")
    for part in (model, tokenizer):
        part.save_pretrained(root / "model")
    command = ["inspect", str(root / "model"), "--task=parity_nl_2", f"--out={root / 'out'}"]
    options = [f"--{name}={value}" for name, value in OPTIONS.items()]
    focus = tiny.focus_on_the_item(1, 3, model.config.num_hidden_layers)
    options.append(f"--bundle={tiny.bundle_with_focus(root, focus)}")
    result = CliRunner().invoke(build_app(), command + options, catch_exceptions=False)
    assert "repairing" in result.stdout
    return root / "out"


def read(path):
    return json.loads(path.read_bytes())


@pytest.mark.slow
def test_the_head_that_focus_moves_is_drawn(out):
    inspection = read(out / "inspection.json")
    focus, roles = inspection["focus"], inspection["roles"]
    assert focus["head"] == focus["top"][0] == "1:3"
    assert (out / "attention.png").is_file()
    assert set(focus["top"]) <= set(roles["effects"])
    shared = len(set(focus["top"]) & set(roles["repairing"]))
    assert f"{shared} are among the {len(focus['top'])} that" in (out / "report.html").read_text()


@pytest.mark.slow
def test_every_figure_and_table_is_written(out):
    figures = (
        "processing-heads fresh-sites answer-writing answer-writing-measures by-layer detector"
    )
    assert {path.stem for path in out.glob("*.png")} >= set(figures.split())
    assert {path.stem for path in out.glob("*.csv")} >= {"entropy", "detector", "overlaps"}
    assert "data:image/svg" in (out / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_effects_before_and_after_repair_equal_plain_knockouts(model, out):
    data = read(out / "inspection.json")
    plan = read(out / "work" / "plan.json")
    trajectories = TypeAdapter(list[Trajectory]).validate_python(plan["sample"])
    errors = [(p.prompt + p.tokens[: s.index], s) for p in trajectories for s in p.sites if s.wrong]
    (repairing,) = parse_heads(data["knocked_out"])

    def probabilities():
        return [oracles.next_logits(model, text).softmax(0) for text, _ in errors]

    intact = probabilities()
    with oracles.columns_zeroed(model, repairing):
        repaired = probabilities()
    mended = [n for n, (_, site) in enumerate(errors) if repaired[n].argmax() in site.right]
    assert len(mended) == data["after_repair"]["sites"] > 0
    for name, effects in data["roles"]["effects"].items():
        with oracles.columns_zeroed(model, parse_heads(name)[0]):
            alone = probabilities()
            with oracles.columns_zeroed(model, repairing):
                both = probabilities()
        falls = [(intact[n] - alone[n])[site.written] for n, (_, site) in enumerate(errors)]
        assert effects["on_wrong"] == pytest.approx(float(sum(falls)) / len(falls), abs=1e-5)
        falls = [(repaired[n] - both[n])[repaired[n].argmax()] for n in mended]
        after = data["after_repair"]["effects"][name]
        assert after == pytest.approx(float(sum(falls)) / len(falls), abs=1e-5)


@pytest.mark.usefixtures("_no_drawing")
@pytest.mark.slow
def test_another_view_scans_nothing_again(model, tokenizer, out, monkeypatch):
    before = read(out / "inspection.json")
    options = OPTIONS | {"final_norm": False}
    with monkeypatch.context() as patch:
        patch.delattr(scans.Scan, "outcome")
        after = inspect_model(model, tokenizer, "parity_nl_2", out, **options)
    assert after["roles"] == before["roles"]
    assert after["answer_writing"] != before["answer_writing"]
    effects = before["roles"]["effects"]
    early = next(head for head in effects if head[0] == "0" and effects[head]["repairs"])
    view = {"knock_out": early, "decode": "1:2"}
    decoded = inspect_model(model, tokenizer, "parity_nl_2", out, **OPTIONS, **view)["decoded"]
    assert decoded["head"] == "1:2"
    assert decoded["before"]["top"] != decoded["after"]["top"]
    blocks = inspection_view.inspection_section(InspectionFile.read(out / "inspection.json")).blocks
    (chart,) = [block for block in blocks if getattr(block, "name", None) == "head-tokens"]
    assert rendered(chart, "png")["png"].startswith(b"\x89PNG")
    with pytest.raises(TcrError, match="seed: 0, not 1"):
        inspect_model(model, tokenizer, "parity_nl_2", out, seed=1, **OPTIONS)
    with pytest.raises(TcrError, match="other files than tcr fit's"):
        Fit(model, tokenizer, out)


@pytest.mark.usefixtures("_no_drawing")
@pytest.mark.slow
def test_a_fits_scans_are_used(model, tokenizer, tmp_path, monkeypatch):
    fit = Fit(
        model, tokenizer, tmp_path / "fit", tasks="parity_nl_2", problems=16, focus=0, **OPTIONS
    )
    located = fit.locate()
    section = inspection_view.head_section(read_head_maps(tmp_path / "fit"))
    assert len(section.blocks[1].draw().axes) == 6
    scanned, start = [], scans.Scan.__init__
    monkeypatch.setattr(
        scans.Scan, "__init__", lambda *args: scanned.append(args[2]) or start(*args)
    )
    options = OPTIONS | {"fit": tmp_path / "fit"}
    data = inspect_model(model, tokenizer, "parity_nl", tmp_path / "out", **options)
    assert data["roles"] == located[f"parity_nl/{data['plan']['type']}"]
    assert sum(data["plan"]["first_errors"].values()) == 16
    (repaired,) = scanned
    assert len(scans.sites_of(repaired)) == data["after_repair"]["sites"]
    with pytest.raises(TcrError, match=r"don't apply \(weights"):
        inspect_model(
            tiny.tiny_model("llama", 2), tokenizer, "parity_nl", tmp_path / "b", **options
        )
    with pytest.raises(TcrError, match="at hops"):
        inspect_model(model, tokenizer, "parity_nl_3", tmp_path / "c", **options)


@pytest.mark.slow
def test_findings_and_bad_settings(model, tokenizer, tmp_path, monkeypatch):
    for options in ({"type": 9}, {"budget": 0}, {"knock_out": "5:0"}, {"fit": tmp_path}, {"x": 1}):
        with pytest.raises(TcrError):
            inspect_model(model, tokenizer, "parity_nl_2", tmp_path / "bad", **options)
    assert not (tmp_path / "bad").exists()
    intact = scans.Scan.outcome
    monkeypatch.setattr(scans.Scan, "outcome", lambda scan, head: intact(scan, None))
    monkeypatch.setattr(inspection_view, "export", lambda *_, **__: None)
    monkeypatch.setattr(page, "rendered", lambda *_, **__: {"svg": b""})
    data = inspect_model(model, tokenizer, "parity_nl_2", tmp_path / "stubborn", demonstrations=0)
    assert (data["knocked_out"], data["entropy"]["repaired"]) == (None, None)
    assert "No scanned head repairs" in (tmp_path / "stubborn" / "report.html").read_text("utf-8")
    monkeypatch.setattr(Site, "wrong", False)
    with pytest.raises(TcrError, match="never an error"):
        inspect_model(model, tokenizer, "parity_nl_2", tmp_path / "perfect", **OPTIONS)
    with pytest.raises(TcrError, match="was stopped"):
        read_head_maps(tmp_path / "perfect")


def test_the_detector_is_judged_on_every_token():
    sites = [
        {"type": 1, "wrong": True, "entropy": 0.9, "entropy_after": 0.2, "right_vote": True},
        {"type": 2, "wrong": True, "entropy": 0.1, "entropy_after": 0.7, "right_vote": True},
        {"type": 1, "wrong": False, "entropy": 0.4, "entropy_after": 0.6, "right_vote": True},
    ]
    sites = [site | {"right_before": 0, "right_after": 0} for site in sites]
    solutions = [FreshSolution(entropy=[0.9, 0.1, 0.4, 0.5, 0.6, 0, 0, 0], sites=sites)]
    (row,) = [row for row in inspect_measures.detector(solutions) if row.tau == 0.3]
    assert [row.precision.value, row.recall.value, row.fires.value] == [0.25, 0.5, 0.5]
    means = {name: mean.value for name, mean in inspect_measures.entropies(solutions, 1)}
    assert means == {"correct": 0.4, "wrong": 0.9, "repaired": 0.2}
