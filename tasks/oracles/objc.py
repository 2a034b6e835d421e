"""ObjC by another route: one sum."""


def oracle(sentences):
    return sum(sentence["count"] for sentence in sentences)


def step_oracle(hop, sentences):
    previous, total = oracle(sentences[: hop - 1]), oracle(sentences[:hop])
    return sentences[hop - 1] | {"previous": previous, "total": total}
