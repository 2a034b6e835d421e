import pytest
import torch
from transformers import (
    GenerationConfig,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from lm_eval_tcr import TcrError
from lm_eval_tcr.decoding.sampling import Sampling
from lm_eval_tcr.decoding.scores import Scores, TokenChoice

QWEN = GenerationConfig(
    do_sample=True,
    temperature=0.7,
    top_p=0.8,
    top_k=20,
    repetition_penalty=1.05,
    eos_token_id=[9, 7],
)


def test_greedy_by_default_but_with_the_models_penalty_and_ends():
    assert Sampling.resolve({}, QWEN, 3) == Sampling(
        repetition_penalty=1.05, eos_token_ids=(3, 7, 9)
    )


@pytest.mark.parametrize("given", [{"do_sample": True}, {"do_sample": True, "temperature": 0.0}])
def test_sampling_takes_unset_values_from_the_model(given):
    assert Sampling.resolve(given, QWEN, 7) == Sampling(True, 0.7, 20, 0.8, 0.0, 1.05, (7, 9))


def test_a_temperature_turns_sampling_on_with_transformers_defaults():
    assert Sampling.resolve({"temperature": 2}, GenerationConfig(), None) == Sampling(True, 2.0, 50)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"num_beams": 4}, "num_beams"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": -1}, "temperature"),
        ({"do_sample": True, "top_p": 1.5}, "top_p"),
        ({"do_sample": "maybe"}, "do_sample"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
    ],
)
def test_bad_settings_are_named(given, named):
    with pytest.raises(TcrError, match=named):
        Sampling.resolve(given, QWEN, 7)


def test_a_setting_of_the_model_that_is_not_implemented_is_not_ignored():
    config = GenerationConfig(no_repeat_ngram_size=3)
    with pytest.raises(TcrError, match="no_repeat_ngram_size=0"):
        Sampling.resolve({}, config, 7)
    assert not Sampling.resolve({"no_repeat_ngram_size": 0}, config, 7).do_sample


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (6, 1.0), (8, 0.8)])
def test_draws_follow_the_distribution_that_transformers_samples(top_k, top_p):
    count, logits = 20_000, torch.linspace(-2, 2, 12)[None]
    warped = TemperatureLogitsWarper(1.5)(None, logits)
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 12)(None, warped))
    expected = warped.softmax(1)[0]
    choices = [TokenChoice(set, None, (0, "request", position)) for position in range(count)]
    draws = Scores(logits.expand(count, -1), choices, Sampling(True, 1.5, top_k, top_p)).proposed
    shares = torch.tensor(draws).bincount(minlength=12) / count
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_logits_that_are_not_finite_are_an_error():
    scores = Scores(torch.full((1, 4), torch.nan), [TokenChoice(set, None, ())], Sampling())
    with pytest.raises(TcrError, match="not finite"):
        _ = scores.proposed
