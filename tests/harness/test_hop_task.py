import json
import math

import pytest

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import families, get_family
from lm_eval_tcr.problems.prompts import chat_messages, plain_prompt
from tests.harness.evaluation import Scripted, evaluate, manager

ONE = {"num_problems": 1}


def first_request(task="objc_3", **arguments):
    model = Scripted()
    evaluate(model, [task], ONE, **arguments)
    return model.requests[0]


@pytest.mark.parametrize("name", sorted(families()))
def test_documents_prompts_and_gold_scores(name):
    family, model = get_family(name), Scripted()
    results = evaluate(model, [f"{name}_3"], {"num_problems": 3})
    problems, demos = family.problems(3, 3), family.demonstrations(2)
    assert [request.doc for request in model.requests] == [p.row() for p in problems]
    prompts = [request.args[0] for request in model.requests]
    assert prompts == [plain_prompt(demos, p.question) for p in problems]
    scores = results["results"][f"{name}_3"]
    for metric in ("exact_match", "exact_match_valid", "chain_correct"):
        assert scores[f"{metric},none"] == 1
    for metric in ("off_template", "incomplete", *(kind.metric for kind in family.error_types)):
        assert scores[f"{metric},none"] == 0


@pytest.mark.parametrize("shots", [0, 1, 5])
def test_num_fewshot_in_plain_and_chat_prompts(shots):
    demos = get_family("objc").demonstrations(shots)
    request = first_request(num_fewshot=shots)
    question = request.doc["question"]
    assert request.args[0] == plain_prompt(demos, question)
    chat = first_request(num_fewshot=shots, apply_chat_template=True)
    assert chat.args[0] == repr(chat_messages(demos, question))


def test_system_instruction_and_single_turn_chat():
    plain = first_request().args[0]
    assert first_request(system_instruction="Be exact.").args[0] == f"Be exact.\n\n{plain}"
    chat = first_request(
        system_instruction="Be exact.", apply_chat_template=True, fewshot_as_multiturn=False
    )
    turns = [{"role": "system", "content": "Be exact."}, {"role": "user", "content": plain}]
    assert chat.args[0] == repr(turns)


def test_data_settings_choose_the_problems_and_are_recorded():
    family, model = get_family("moas"), Scripted()
    settings = {"data_seed": 7, "num_problems": 4, "split": "validation"}
    results = evaluate(model, ["moas_5"], settings | {"version": "model-v2", "seed": 3})
    assert [r.doc for r in model.requests] == [
        p.row() for p in family.problems(5, 4, "validation", 7)
    ]
    assert settings.items() <= results["configs"]["moas_5"]["metadata"].items()
    assert results["versions"]["moas_5"].startswith(f"{family.version}+claims")
    assert len(manager().load(["moas_5"])["tasks"]["moas_5"].eval_docs) == 100


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"metadata": {"num_problems": 0}}, "num_problems is 0"),
        ({"metadata": {"num_problems": 2.5}}, "num_problems is 2.5"),
        ({"metadata": {"num_problems": True}}, "num_problems is True"),
        ({"metadata": {"num_problems": 10**9}}, "from 1 to"),
        ({"metadata": {"data_seed": "abc"}}, "data_seed is 'abc'"),
        ({"metadata": {"reader": "claims"}}, "must be any or template"),
        ({"metadata": {"split": "dev"}}, "split is 'dev'"),
        ({"metadata": {"num_problem": 5}}, "Write num_problems"),
        ({"metadata": {"data-seed": 5}}, "Write data_seed"),
        ({"num_fewshot": -1}, "num_fewshot is -1"),
        ({"gen_kwargs": "max_new_tokens=0"}, "max_new_tokens is 0"),
        ({"gen_kwargs": "max_new_tokens=5,max_gen_toks=6"}, "given twice"),
        ({"gen_kwargs": "do_sample=no"}, "do_sample is 'no'"),
        ({"gen_kwargs": "temperature=-1"}, "temperature=-1 must be"),
    ],
)
def test_bad_settings_are_refused_before_the_model_loads(arguments, cause):
    with pytest.raises(TcrError, match=cause):
        evaluate("no-such-model", ["objc"], **arguments)


def test_metadata_that_lm_eval_would_drop_is_refused():
    tasks = manager()
    from lm_eval import simple_evaluate

    with pytest.raises(TcrError, match="Pass the metadata to TaskManager"):
        simple_evaluate(Scripted(), tasks=["objc_3"], task_manager=tasks, metadata={"data_seed": 1})


def test_a_limit_above_the_number_of_problems_is_pointed_out(caplog):
    first_request(limit=5)
    assert "fewer than --limit" in caplog.text


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        (None, {"do_sample": False, "temperature": 0.0}),
        ("do_sample=true", {"do_sample": True}),
        ("temperature=0.7", {"do_sample": True, "temperature": 0.7}),
        ("do_sample=true,top_p=0.8", {"do_sample": True, "top_p": 0.8}),
        ("do_sample=false,temperature=0.7", {"do_sample": False, "temperature": 0.0}),
        ("max_new_tokens=9", {"do_sample": False, "temperature": 0.0, "max_gen_toks": 9}),
        ("max_tokens=9,do_sample=true", {"do_sample": True, "max_gen_toks": 9}),
    ],
)
def test_generation_settings_that_reach_the_model(asked, sent):
    defaults = {"until": ["\nProblem:"], "max_gen_toks": get_family("objc").token_budget(3)}
    assert first_request(gen_kwargs=asked).args[1] == defaults | sent


def test_the_commands_settings_beat_a_configs_which_beat_the_defaults():
    task = {"task": "objc_3", "generation_kwargs": {"max_gen_toks": 50, "temperature": 0.5}}
    assert first_request(task, gen_kwargs="max_new_tokens=9").args[1] == {
        "until": ["\nProblem:"],
        "max_gen_toks": 9,
        "temperature": 0.5,
        "do_sample": True,
    }


def test_the_request_cache_cannot_pair_old_prompts_with_new_problems(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.caching.cache.PATH", str(tmp_path))
    for seed in (0, 1):
        model = Scripted()
        evaluate(model, ["moas_4"], ONE | {"data_seed": seed}, cache_requests=True)
        assert get_family("moas").problems(4, 1, seed=seed)[0].question in model.requests[0].args[0]


def test_scores_and_standard_errors_of_mixed_responses():
    problems = get_family("moas").problems(4, 6)
    wrong = str(int(problems[1].answer) + 1)
    responses = [
        problems[0].solution,
        wrong.join(problems[1].solution.rsplit(problems[1].answer, 1)),
        problems[2].solution[: len(problems[2].solution) // 2],
        f"The answer is {problems[3].answer}.",
        f"The answer is {problems[4].answer}.",
        problems[5].solution,
    ]
    by_id = {problem.id: response for problem, response in zip(problems, responses, strict=True)}
    results = evaluate(Scripted(lambda doc: by_id[doc["id"]]), ["moas_4"], {"num_problems": 6})
    scores = {key.removesuffix(",none"): v for key, v in results["results"]["moas_4"].items()}
    wrong_conclusion = get_family("moas").error_types[2].metric
    assert scores["exact_match"] == pytest.approx(4 / 6)
    assert scores["exact_match_stderr"] == pytest.approx(math.sqrt(4 / 6 * 2 / 6 / 5))
    assert scores["exact_match_valid"] == pytest.approx(2 / 4)
    assert scores["exact_match_valid_stderr"] == pytest.approx(math.sqrt(0.25 / 3))
    assert scores["chain_correct"] == pytest.approx(2 / 6)
    assert scores["incomplete"] == scores[wrong_conclusion] == pytest.approx(1 / 6)
    for sample in results["samples"]["moas_4"]:
        verdicts = set(sample["metrics"]) - {"exact_match", "exact_match_valid", "out_of_tokens"}
        assert sum(sample[metric] for metric in verdicts - {"hops_right"}) == 1
    assert [sample["hops_right"] for sample in results["samples"]["moas_4"]] == [4, 4, 1, 0, 0, 4]


@pytest.mark.parametrize(("with_steps", "mean"), [(0, math.nan), (1, 1.0)])
def test_too_few_answers_with_steps_give_no_standard_error(with_steps, mean):
    from lm_eval.utils import handle_non_serializable, make_table

    worked = {problem.id for problem in get_family("moas").problems(4, 3)[:with_steps]}
    model = Scripted(lambda doc: doc["solution" if doc["id"] in worked else "answer"])
    results = evaluate(model, ["moas_4"], {"num_problems": 3})
    scores = results["results"]["moas_4"]
    assert scores["exact_match_valid,none"] == pytest.approx(mean, nan_ok=True)
    assert scores["exact_match_valid_stderr,none"] == "N/A"
    assert "exact_match_valid" in make_table(results)
    assert "exact_match_valid" in json.dumps(results, default=handle_non_serializable)


def test_predict_only_logs_responses_without_scores():
    results = evaluate(Scripted(), ["objc_3"], ONE, predict_only=True)
    assert results["samples"]["objc_3"][0]["metrics"] == ["bypass"]


def test_repeats_that_a_filter_keeps_are_averaged():
    keep_all = [{"name": "all", "filter": [{"function": "take_first_k", "k": 4}]}]
    right = iter([True, False, True, True])
    model = Scripted(lambda doc: doc["solution"] if next(right) else "")
    results = evaluate(model, [{"task": "objc_3", "repeats": 4, "filter_list": keep_all}], ONE)
    assert results["results"]["objc_3"]["exact_match,all"] == 0.75


@pytest.mark.parametrize(
    ("config", "command", "sent"),
    [
        ({"do_sample": False}, {"temperature": 0.7}, (True, 0.7)),
        ({"do_sample": True, "temperature": 0.7}, {"temperature": 0}, (False, 0.0)),
        ({"do_sample": False, "temperature": 0}, {"do_sample": True}, (True, None)),
        ({"do_sample": False, "temperature": 0.7}, {"do_sample": True}, (True, 0.7)),
    ],
)
def test_the_command_decides_whether_to_sample(config, command, sent):
    task = {"task": "objc_3", "generation_kwargs": config}
    settings = first_request(task, gen_kwargs=command).args[1]
    assert (settings["do_sample"], settings.get("temperature")) == sent


@pytest.mark.parametrize(("model_args", "warned"), [(None, True), ("seed=3", False)])
def test_a_seed_that_chooses_no_problems_is_pointed_out(caplog, model_args, warned):
    evaluate(Scripted(), ["moas_3"], ONE | {"seed": 3}, model_args=model_args)
    assert ("seed does not change the problems; data_seed does" in caplog.text) == warned
