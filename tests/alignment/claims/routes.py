"""Right chains by routes other than the template's.

A route passes each value that it works out through `say`, which may spoil one of them. It gets back
the value to go on with, and the text to write.
"""

OTHER = {"heads": "tails", "tails": "heads"}


def terms_of(facts):
    if "sentences" in facts:
        return [sentence["count"] for sentence in facts["sentences"]]
    return [facts["first"], *(int(f"{t['sign']}{t['operand']}") for t in facts["terms"])]


def written(first, terms):
    return " ".join([str(first), *(f"{'-' if t < 0 else '+'} {abs(t)}" for t in terms)])


def one_by_one(facts, say, order=list, line="{0} {1} {2} = {3}"):
    total, *terms = order(terms_of(facts))
    for term in terms:
        before, (total, text) = total, say(total + term)
        words = ("-", "minus") if term < 0 else ("+", "plus")
        yield line.format(before, words[0], abs(term), text, words[1])
    return total


def backwards(facts, say):
    return (yield from one_by_one(facts, say, lambda terms: terms[::-1], "- $ {0} {1} {2} = {3} $"))


def in_words(facts, say):
    return (yield from one_by_one(facts, say, line="Next, {0} {4} {2} is {3}."))


def in_a_table(facts, say):
    return (yield from one_by_one(facts, say, line="| {0} {1} {2} | {3} |"))


def by_sign(facts, say):
    sums = []
    for name, sign in (("added", 1), ("taken away", -1)):
        group = [sign * term for term in terms_of(facts) if sign * term > 0]
        total = sum(group)
        if len(group) > 1:
            total, text = say(total)
            yield f"**Those {name}:** {written(group[0], group[1:])} = {text}"
        sums.append(total)
    total, text = say(sums[0] - sums[1])
    yield f"Together: {sums[0]} \u2212 {sums[1]} = {text}"
    return total


def rewritten(facts, say):
    total, *terms = terms_of(facts)
    yield f"\\begin{{align}} & {written(total, terms)} \\\\"
    while terms:
        total, text = say(total + terms.pop(0))
        yield f"&= {written(text, terms)} \\\\"
    yield "\\end{align}"
    return total


def parts_of(number):
    return [int(d) * 10**shift for shift, d in enumerate(str(number)[::-1]) if d != "0"]


def partial_products(facts, say, whole="left", split="right", in_a_column=False):
    rows = []
    for part in parts_of(facts[split]):
        rows.append(say(facts[whole] * part))
        yield f"\\( {facts[whole]} \\times {part:,} = {rows[-1][1]} \\)"
    values = [value for value, _ in rows]
    if len(rows) == 1:
        return values[0]
    total, text = say(sum(values))
    if in_a_column:
        yield "\n".join(["Add them:", *(f"{value:>12,}" for value in values), "-" * 12, text])
    else:
        yield f"{written(values[0], values[1:])} = {text}"
    return total


def other_factor_in_a_column(facts, say):
    return (yield from partial_products(facts, say, "right", "left", in_a_column=True))


def rounding_up(facts, say):
    left, right = facts["left"], facts["right"]
    whole = 10 ** len(str(right))
    yield f"{right} = {whole} - {whole - right}"
    (large, first), (small, second) = say(left * whole), say(left * (whole - right))
    yield f"{left} times {whole} is {first}, and {left} x {whole - right} = {second}."
    total, text = say(large - small)
    yield f"Subtracting {small} from {large} gives {text}."
    return total


def word_by_word(facts, say, line="- {0} \u2192 {1}"):
    letters = ""
    for word in facts["words"]:
        letter, text = say(word[-1])
        letters += letter
        yield line.format(word, text)
    return letters


def letter_then_word(facts, say):
    return (yield from word_by_word(facts, say, 'We take "{1}" from "{0}".'))


def list_of_letters(facts, say):
    said = [say(word[-1]) for word in facts["words"]]
    yield "The last letters are " + ", ".join(f'"{text}"' for _, text in said) + "."
    return "".join(letter for letter, _ in said)


def every_turn(facts, say, only_flips=False):
    side = facts["start"]
    for turn in facts["turns"]:
        if turn["action"] == "flips":
            before, (side, text) = side, say(OTHER[side])
            yield f"{turn['name']} turns it over, from {before} to {text}."
        elif not only_flips:
            side, text = say(side)
            yield f"{turn['name']} does nothing, so it stays {text}."
    return side


def only_flips(facts, say):
    return (yield from every_turn(facts, say, only_flips=True))


def counting_flips(facts, say):
    flips, text = say(sum(turn["action"] == "flips" for turn in facts["turns"]))
    yield f"The total number of flips is {text}."
    return OTHER[facts["start"]] if flips % 2 else facts["start"]


def depths(facts, say, line="- `{0}`: the depth is now {1}"):
    depth = 0
    for entry in facts["logs"]:
        depth, text = say(max(0, depth + {"../": -1, "./": 0}.get(entry, 1)))
        yield line.format(entry, text)
    return depth


def depths_in_a_table(facts, say):
    return (yield from depths(facts, say, "| '{0}' | {1} |"))


def comparisons(facts, say):
    count, query = 0, facts["query"]
    for index, (start, end) in enumerate(zip(facts["starts"], facts["ends"], strict=True)):
        holds = start <= query <= end
        count, text = say(count + holds)
        yield f"i = {index}: {start} <= {query} <= {end} is {holds}, so count = {text}"
    return count


def intervals(facts, say):
    inside = [s <= facts["query"] <= e for s, e in zip(facts["starts"], facts["ends"], strict=True)]
    count = 0
    for start, end, holds in zip(facts["starts"], facts["ends"], inside, strict=True):
        count, text = say(count + holds)
        yield f"* From {start} to {end}: {'yes' if holds else 'no'}. The count is {text}."
    return count


ROUTES = {
    "moas": [one_by_one, backwards, in_words, in_a_table, by_sign, rewritten],
    "objc": [one_by_one, backwards, in_words, rewritten],
    "mdm": [partial_products, other_factor_in_a_column, rounding_up],
    "llc": [word_by_word, letter_then_word, list_of_letters],
    "parity_nl": [every_turn, only_flips, counting_flips],
    "clf": [depths, depths_in_a_table],
    "nums": [comparisons, intervals],
}
