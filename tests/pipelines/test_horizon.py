"""The search, against a server on this machine and against simulated models."""

import json
import random
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks import horizons as simulated
from lm_eval_tcr import TcrError, measure_horizons, read_horizons
from lm_eval_tcr.cli.main import build_app
from lm_eval_tcr.harness import asking
from lm_eval_tcr.pipelines.horizon.search import Search
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.survival import Share
from tests.cli.test_horizon import wrong_at
from tests.harness.evaluation import Scripted


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(asking, "PAUSES", (0, 0))
    monkeypatch.setattr("lm_eval_tcr.reporting.exports.rendered", lambda *_: {"pdf": b""})


def careless(doc, rate=0.1):
    rng = random.Random(doc["question"])
    hop = next((hop for hop in range(1, doc["hops"] + 1) if rng.random() < rate), None)
    return wrong_at(doc, hop) if hop else doc["solution"]


class Flaky(BaseHTTPRequestHandler):
    """Of each 23 requests, one fails, one is rate-limited and two get an empty reply."""

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.calls += 1
        turn = server.calls % 23
        status = 503 if server.calls > server.lifetime else {3: 500, 9: 429}.get(turn, 200)
        problem = get_family("moas").read(request["messages"][-1]["content"])
        text = {5: "", 15: None}.get(turn, careless(problem.row()))
        server.answered[problem.question] += status == 200
        choice = {"index": 0, "message": {"content": text}, "finish_reason": "stop"}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        server.calls, server.lifetime, server.answered = 0, 26, Counter()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_failing_server_is_never_asked_twice(server, tmp_path):
    def search(more=""):
        address = f"http://127.0.0.1:{server.server_port}/v1/chat/completions"
        arguments = f"model=m,base_url={address},max_retries=1,auth_token=hush{more}"
        line = f"horizon --model local-chat-completions --model-args {arguments} --tasks moas_2..40"
        line += f" --precision 0.5 --json --out {tmp_path / 'out'}"
        return CliRunner().invoke(build_app(("horizon",)), line.split())

    stopped = search()
    assert "keeps failing" in str(stopped.exception)
    assert stopped.stderr.startswith("This spends at most 1,000,000 tokens")
    server.lifetime = 10**6
    (found,) = json.loads(search().stdout)["horizons"]
    low, high = found["h50"]["ci"]
    # One interval in twenty misses the truth, so coverage is left to the simulations below.
    assert low / 1.1 < 6.58 < 1.1 * high and high <= 1.5**2 * low
    assert set(server.answered.values()) == {1} and found["n"] == len(server.answered)
    assert found["censored"] == sum(point["censored"]["empty"] for point in found["points"]) > 0
    assert read_horizons(tmp_path / "out")[0].to_json() == found
    assert "hush" not in (tmp_path / "out/work/horizon.json").read_text("utf-8")
    assert "other settings (model_args.seed)" in str(search(",seed=2").exception)


def test_it_keeps_to_its_budget_and_goes_on_with_a_larger_one(tmp_path, capsys):
    model = Scripted(careless)
    for budget in (8000, 16000):
        (found,) = measure_horizons(model, "moas_2..40", tmp_path, budget=budget)
        most = sum(len(r.args[0]) / 3 + r.args[1]["max_gen_toks"] for r in model.requests)
        assert budget / 2 < most <= budget
        assert found.problems == len(model.requests)
        assert "The budget is spent" in capsys.readouterr().err


def test_hf_and_tcr_hf_give_the_same_responses(saved_model, tmp_path):
    options = {"gen_kwargs": {"max_gen_toks": 4}, "demonstrations": 0, "budget": 150}
    for name, mode in {"hf": {}, "tcr-hf": {"mode": "base"}}.items():
        arguments = {"pretrained": saved_model, "device": "cpu", "dtype": "float32"} | mode
        measure_horizons(name, "moas_3..9", tmp_path / name, model_args=arguments, **options)
    plain, ours = (path.read_text("utf-8") for path in tmp_path.glob("*/responses.jsonl"))
    assert plain == ours and '"reached_limit": true' in plain


def test_it_keeps_to_the_context(tmp_path):
    model = Scripted()
    model.max_length, model.tok_encode = 500, str.split
    (found,) = measure_horizons(model, "moas_2..99", tmp_path)
    assert found.text(found.h50) == f"above {found.lengths[-1].hops}" and found.problems <= 40
    assert all(len(r.args[0].split()) + r.args[1]["max_gen_toks"] <= 500 for r in model.requests)


@pytest.mark.parametrize(
    ("answer", "text"), [(lambda doc: wrong_at(doc, 1), "below 3"), (lambda doc: "", "unknown")]
)
def test_a_hopeless_model_ends_the_search_soon(tmp_path, answer, text):
    (found,) = measure_horizons(Scripted(answer), "moas_3..99", tmp_path)
    assert (found.text(found.h50), found.problems) == (text, 30)


@pytest.mark.parametrize("tasks", ["moas_5", "moas,moas_2..9", "maos", ""])
def test_bad_tasks_are_refused_before_a_model_loads(tmp_path, tasks):
    with pytest.raises(TcrError, match=r"moas|tasks"):
        measure_horizons("no-such-model", tasks, tmp_path)


@pytest.mark.parametrize("last_right", [2, 21, 400])
def test_it_closes_in_on_a_sudden_fall(last_right):
    search, asked = Search(5, 2, 1000, 0.01), Counter()
    while hops := search.next_hops([Share(n, n <= last_right, asked[n]) for n in asked]):
        asked[hops] += 10
        assert asked.total() < 600
    assert min(abs(hops - last_right) for hops in asked) <= 0.02 * last_right


def test_simulated_searches_cover_the_truth_for_a_third_of_the_tokens():
    rng, covered = np.random.default_rng(0), []
    for model in list(simulated.MODELS.values())[:3]:
        found, spent = zip(*(simulated.searched(model, rng) for _ in range(15)), strict=True)
        covered.append(simulated.coverage(found, model.h50()).value)
        width = np.mean([high / low for _, low, high in found])
        assert 3 * np.mean(spent) < simulated.grid_tokens(model, simulated.WIDE_GRID, width)
    assert np.mean(covered) > 0.85


@pytest.mark.parametrize("name", list(simulated.MODELS)[:6])
def test_simulated_runs_cover_the_truth(name):
    model, rng = simulated.MODELS[name], np.random.default_rng(0)
    found = [simulated.on_the_paper_grid(model, rng) for _ in range(40)]
    assert simulated.coverage(found, model.h50()).value > 0.85
    assert np.median([h.value for h in found]) == pytest.approx(model.h50(), rel=0.08)
