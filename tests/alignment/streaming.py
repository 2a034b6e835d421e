from lm_eval_tcr.alignment import Follower, Reader


def assert_right_at_every_character(problem, response):
    reader = Reader(problem)
    for at, char in enumerate(response):
        reader = reader.feed(char)
        assert not reader.doomed and reader.error is None, response[: at + 1]
    assert Follower(problem.family.grammar).feed(response + "\n").concluded
