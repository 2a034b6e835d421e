"""MOAS in any wording: the terms may be added in any order, by sign, or in columns."""

from lm_eval_tcr.alignment.claims import Working, asked_expression, follow_sum


def follow(case):
    if case.facts:
        signs = {"+": 1, "-": -1}
        terms = [
            case.facts["first"],
            *(signs[t["sign"]] * t["operand"] for t in case.facts["terms"]),
        ]
    elif asked := asked_expression(case):
        terms = [term.value for term in asked.terms]
    else:
        return Working(unread=True)
    working = follow_sum(case, terms, operand="operand", previous="previous", sign="sign")
    if not working.excused:
        return working
    # A heading such as "Subtract 25" is right in any place, if its equation does just that.
    for heading in case.text.find(r"\b(add|subtract) (\d+)(?=: -?\d+ ([-+]) \2\b)"):
        if heading[3] == {"add": "+", "subtract": "-"}[heading[1].lower()]:
            working.excused.append(case.text.span(*heading.span()))
    for first in case.text.find(r"\bstart with (\d+)(?=\.\n.{0,20}: \1 )"):
        working.excused.append(case.text.span(*first.span(1)))
    return working
