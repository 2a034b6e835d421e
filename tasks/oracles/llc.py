"""LLC by another route: the letters that stand before a word's end."""

import re


def oracle(words):
    return "".join(re.findall(r"\w\b", " ".join(words)))


def step_oracle(hop, words):
    letters = oracle(words[:hop])
    return {"word": words[hop - 1], "letter": letters[-1], "letters": letters}
