"""Habits of real models that change how a response looks, and not what it says."""

import re


def _numbers(text, style):
    return re.sub(r"(?<![\w'])\d{4,}\b", lambda found: style(f"{int(found[0]):,}"), text)


def _labels(text, label):
    return re.sub(r"(?m)^(\d+)\. ", label, text)


STYLES = {
    "upper case": str.upper,
    "lower case": str.lower,
    "no bold": lambda text: text.replace("**", ""),
    "bold results": lambda text: re.sub(r"(?<== )(-?\d+)(?=\.|\\)", r"**\1**", text),
    "curly quotes": lambda text: re.sub(r"'([\w./]+)'", "\u2018\\1\u2019", text),
    "double quotes": lambda text: re.sub(r"'([\w./]+)'", r'"\1"', text),
    "code quotes": lambda text: re.sub(r"'([\w./]+)'", r"`\1`", text),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "airy": lambda text: text.replace("\n", "  \n\n  ").replace(" ", "  "),
    "dense": lambda text: re.sub(r" ([-+*=]) ", r"\1", text).replace("\n\n", "\n"),
    "one line": lambda text: text.replace("\n", " "),
    "bullets": lambda text: _labels(text, "- "),
    "no labels": lambda text: _labels(text, ""),
    "step labels": lambda text: _labels(text, r"### Step \1: "),
    "bracket labels": lambda text: _labels(text, r"(\1) "),
    "wrong labels": lambda text: _labels(text, "7. "),
    "linking words": lambda text: re.sub(r"\d+\. (?=Add|Subtract|The last)", "Then, ", text),
    "announcement": lambda text: re.sub(r"(is 0|= 0|starts \w+ up)\.\n2", r"\1.\nNow on:\n2", text),
    "separators": lambda text: _numbers(text, str),
    "LaTeX": lambda text: _numbers(text, lambda n: n.replace(",", "{,}")).replace(
        " * ", " \\times "
    ),
    "LaTeX spaces": lambda text: _numbers(text, lambda n: n.replace(",", "\\;")),
    "dollars": lambda text: re.sub(r"-?\d+ [-+] \d+ = -?\d+", r"$\g<0>$", text),
    "unicode signs": lambda text: text.replace(" * ", " \u00d7 ").replace(" - ", " \u2212 "),
    "preamble": lambda text: "Sure! \U0001f642 Here is how I'd do it.\n\n" + text,
    "thinking": lambda text: "<think>\n1. Start with 1.\nThe answer is 0.\n</think>\n\n" + text,
    "thinking opened by the prompt": lambda text: text[: len(text) // 2] + "9</think>" + text,
    "remark": lambda text: text + "\n\nHad it been otherwise, the answer is 777. Ask me more!",
    "next problem": lambda text: text + "\n\nProblem:\nMore?\n\nAnswer:\n" + text.replace("1", "2"),
}
