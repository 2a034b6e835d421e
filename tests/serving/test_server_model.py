"""`tcr-server` against a stand-in for vLLM."""

import json
import threading

import pytest
from typer.testing import CliRunner

from lm_eval_tcr.cli.main import build_app
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness.server_model import ServerLM
from tests import tiny
from tests.harness.evaluation import command, manager
from tests.serving.mock_vllm import MockVllm, listening
from tests.serving.running import assert_same_as_tcr_hf, run

pytestmark = pytest.mark.slow


@pytest.fixture
def server(llama, tokenizer, exported, monkeypatch):
    monkeypatch.setattr("lm_eval_tcr.serving.endpoint.FIRST_PAUSE", 0)
    mock = MockVllm(llama, tokenizer, exported)
    with listening(mock.answer) as mock.url:
        mock.arguments = {"base_url": mock.url, "bundle": str(exported)}
        yield mock


def is_a_task(body):
    """And not one of the checks at the start."""
    return "cache_salt" not in body


@pytest.mark.parametrize(
    ("model_args", "generation"),
    [
        ({}, {}),
        ({"selector": "random", "votes": 2, "seed": 5}, {"repetition_penalty": 1.5}),
        ({"mode": "rr"}, {"until": ["e"]}),
    ],
)
def test_the_text_is_that_of_tcr_hf(
    server, saved_model, exported, tmp_path, model_args, generation
):
    record = assert_same_as_tcr_hf(
        f"{server.url}/v1/completions",
        *(saved_model, tmp_path, generation),
        bundle=str(exported),
        **model_args,
    )
    assert 0 < record["changed"] <= record["triggers"] < record["tokens"]
    assert record["undecided"] == 0


def test_the_gold_detector_triggers_at_the_first_wrong_value(server, tokenizer, tmp_path):
    doc = manager(metadata={"num_problems": 3}).load(["llc_2"])["tasks"]["llc_2"].eval_docs[0]
    right = doc["solution"]
    slip = right.rindex(doc["answer"])
    script = tokenizer.encode(right[:slip] + "zz" + right[slip + 2 :], add_special_tokens=False)
    complete = server._complete

    def scripted(body):
        reply = complete(body | {"max_tokens": 1})
        if is_a_task(body) and body["model"] == "tiny" and not body["logprobs"]:
            asked = tokenizer.decode(body["prompt"]).partition("Answer:\n")[2]
            done = len(tokenizer.encode(asked, add_special_tokens=False))
            reply["token_ids"] = script[done : done + body["max_tokens"]] or [tiny.EOS]
        return reply

    server._complete = scripted
    lines, _ = run(
        "tcr-server", tmp_path, {"max_gen_toks": 200}, 1, **server.arguments, mode="tcr-gold"
    )
    assert [(t.offset, t.before[0], len(t.votes)) for t in lines[0].triggers] == [(slip, "z", 3)]


def test_with_few_logprobs_the_tokens_in_doubt_are_counted(server, tmp_path):
    server.max_logprobs = 20
    with pytest.raises(TcrError, match="--max-logprobs 1000, or pass max_logprobs=20"):
        ServerLM(**server.arguments)
    lines, record = run("tcr-server", tmp_path, **server.arguments, max_logprobs=20)
    assert record["undecided"] == sum(line.entropy_doubt.undecided for line in lines) > 0
    assert record["entropy_error"] == max(line.entropy_doubt.error for line in lines) > 0.1


def test_responses_overlap_and_failed_requests_are_asked_again(server, tmp_path):
    expected, _ = run("tcr-server", tmp_path, **server.arguments, num_concurrent=1)
    together, failures = threading.Barrier(2, timeout=60), [500, 429, "hang up", 503]
    waiting = [together.wait] * 2

    def fail_together(body):
        if is_a_task(body) and waiting:
            waiting.pop()()
        return failures.pop() if is_a_task(body) and failures else None

    server.before = fail_together
    assert run("tcr-server", tmp_path, **server.arguments)[0] == expected
    assert not together.broken and not failures


def test_a_failed_run_resumes_unless_the_weights_have_changed(server, tmp_path):
    def tasks_asked(**more):
        server.bodies.clear()
        lines, _ = run("tcr-server", tmp_path, **server.arguments, num_concurrent=1, **more)
        return lines, [body["prompt"] for body in server.bodies if is_a_task(body)]

    expected, asked = tasks_asked()
    server.before = lambda body: body["prompt"] == asked[-1] and 503
    with pytest.raises(TcrError, match=r"keeps failing at /v1/completions \(HTTP 503"):
        tasks_asked(journal=tmp_path / "journal")
    server.before = lambda body: None
    resumed, left = tasks_asked(journal=tmp_path / "journal")
    assert resumed == expected and left and asked[0] not in left
    server.model.get_decoder().norm.weight.data *= 1.01
    assert asked[0] in tasks_asked(journal=tmp_path / "journal")[1]


def test_a_server_that_changes_during_the_run_stops_it(server, tmp_path):
    server.before = lambda body: server.adapters.update(
        {"another": None} if is_a_task(body) else {}
    )
    with pytest.raises(TcrError, match="changed during the run"):
        run("tcr-server", tmp_path, **server.arguments, journal=tmp_path / "journal")
    assert not list(tmp_path.glob("journal/*/*"))


ALL = {name: name for name in ("knockout-1-2", "knockout-0-3", "knockout-2-1")}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"adapters": {"knockout-1-2": "knockout-1-2"}}, "no adapter named knockout-0-3"),
        ({"adapters": ALL | {"knockout-2-1": None}}, "ignores the adapter knockout-2-1"),
        ({"adapters": ALL | {"knockout-2-1": "knockout-0-3"}}, "another adapter|one adapter under"),
        ({"reported": None}, "no log-probabilities"),
        ({"reported": lambda logits, _: logits}, "not the model's raw ones"),
        ({"reported": lambda logits, by: (logits / by).log_softmax(0)}, "not the model's raw ones"),
        ({"tokenizer": tiny.family_tokenizer("qwen")}, "another tokenizer"),
        ({"key": "secret"}, "Put its key in TCR_API_KEY"),
    ],
)
def test_a_faulty_server_is_refused_at_the_start(server, saved_model, fault, cause):
    vars(server).update(fault)
    by_name = {"base_url": server.url, "pretrained": saved_model, "heads": "1:2+0:3+2:1"}
    for arguments in [by_name, server.arguments][: 1 + ("adapters" in fault)]:
        with pytest.raises(TcrError, match=cause):
            ServerLM(**arguments)


def test_another_model_of_the_same_shape_is_refused(server):
    tiny.randomise(server.model.get_decoder().embed_tokens, seed=1)
    with pytest.raises(TcrError, match="another model than the export"):
        ServerLM(**server.arguments)


def test_a_quantised_copy_is_accepted_with_a_warning(server, caplog):
    for name, weight in server.model.named_parameters():
        if "proj" in name and "lora" not in name:
            step = weight.abs().max() / 15
            weight.data = (weight / step).round() * step
    ServerLM(**server.arguments)
    assert "as those of a quantised copy" in caplog.text


def test_a_reply_of_another_kind_of_server_is_refused(exported):
    with listening(lambda *_: (200, ["hello"])) as url, pytest.raises(TcrError, match="or vLLM"):
        ServerLM(base_url=url, bundle=str(exported))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"combine": "focus"}, "no adapter can hold"),
        ({"combine": "rescale"}, "an adapter acts on every token"),
        ({"scope": "response"}, "an adapter acts on every token"),
        ({"selector": "probe"}, "hidden states"),
        ({"mode": "dola"}, "contrasts layers"),
        ({"guided": True}, "can't write ahead"),
        ({"entropy": "processed"}, "all of the logits"),
        ({"detector": "mine:Detector"}, "Your own detector"),
        ({"dtype": "float32"}, "`dtype` is not an argument of tcr-server"),
        ({"tua": 1}, "Did you mean `tau`"),
        ({"base_url": "8080"}, "is not a URL"),
        ({"bundle": None}, "Name the server's model"),
    ],
)
def test_what_a_server_cannot_do_is_refused_before_it_is_asked(server, arguments, cause):
    with pytest.raises(TcrError, match=cause):
        ServerLM(**server.arguments | arguments)
    assert not server.bodies


def test_the_vote_does_not_run_in_place_of_a_bundles_own_rule(server, saved_model, tmp_path):
    bundle = tiny.bundle_with_focus(tmp_path, tiny.random_focus())
    arguments = server.arguments | {"pretrained": saved_model, "bundle": str(bundle)}
    with pytest.raises(TcrError, match=r"(?s)no adapter can hold.*add combine=majority,"):
        ServerLM(**arguments)
    assert ServerLM(**arguments, combine="majority").get_model_info()["tcr"]["heads"] == "1:2+0:3"


def test_a_prompt_must_fit_the_servers_context(server, tmp_path):
    with pytest.raises(TcrError, match="context of 1000 tokens"):
        run("tcr-server", tmp_path, {"max_gen_toks": 1000}, **server.arguments)


def test_the_commands_read_a_run_and_its_record_repeats_it(server, exported, tmp_path, monkeypatch):
    server.key = "secret"
    monkeypatch.setenv("TCR_API_KEY", server.key)

    def evaluated(name, model_args):
        words = ["--model", "tcr-server", "--tasks", "llc_2", "--limit", 2, "--num_fewshot", 0]
        words += ["--gen_kwargs", "max_gen_toks=6", "--model_args", model_args, "--log_samples"]
        assert command(monkeypatch, *words, "--output_path", tmp_path / name) == 0
        text = next((tmp_path / name).rglob("results_*.json")).read_text("utf-8")
        assert "secret" not in text
        return json.loads(text)["config"]["tcr"]

    shared = f"base_url={server.url},bundle={exported}"
    evaluated("base", f"{shared},mode=base")
    record = evaluated("tcr", f"{shared},trace={tmp_path / 'tcr' / 'trace.jsonl'}")
    assert (record["combine"], record["server"], record["served_model"]) == (
        "majority",
        "vllm",
        "tiny",
    )
    assert evaluated("again", json.dumps(record)) == record
    base, corrected, page = tmp_path / "base", tmp_path / "tcr", tmp_path / "report.html"
    for words in (
        ["align", corrected],
        ["compare", base, corrected],
        ["horizon", corrected],
        ["report", base, corrected, "--out", page],
    ):
        result = CliRunner().invoke(build_app((words[0],)), list(map(str, words)))
        assert result.exit_code == 0, result.exception
    assert "1:2" in page.read_text("utf-8")
