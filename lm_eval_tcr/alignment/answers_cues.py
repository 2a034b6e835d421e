"""The wording that tells a conclusion from a step, matched against one lower-case sentence.

A model's text can be degenerate, so each repeat here is anchored, bounded or ends at a delimiter.
"""

import re

ANSWER_IS = re.compile(
    r"(?:(?:^|\b(?:the|my|our|your|final|correct|so|therefore|thus),? )answer|\"answer\""
    r"|\bfinal (?:result|solution))"
    r"(?: (?:to|for|of) [^,:=]{1,100}?| here| \([^()]{1,40}\))?"
    r"(?= is\b| (?:would|will|should|must) be\b| ?[:=]|$)"
)
IS_THE_ANSWER = re.compile(r" is (?:the|my|our) (?:final |correct )?answer\b")
CONCLUDES = re.compile(
    r"(?:and )?(?:therefore|thus|hence|so(?! far)|consequently|finally|overall|altogether"
    r"|in (?:conclusion|summary|total|the end)|at the end|to (?:conclude|summari[sz]e)|conclusion"
    r"|after [^,]{0,40}\b(?:all|each|every|last|final|these))\b"
)
FINAL = re.compile(
    r"\b(?:final(?! (?:letter|character|digit|step|action|\d))|is finally|ends? up|in total"
    r"|in the end|grand total)\b"
)
OUTCOME = re.compile(
    r"\b(?:total|result\w*|sum|product|solution|output|outcome|returns?|count|number of|there are"
    r"|(?:we|you) get|(?:i|you) have|concatenat\w+|combin\w+|\w*join\w*|merg\w+|link\w+|together"
    r"|string|new (?:word|sequence)|form(?:s|ed)?|creat\w+|makes|spells?)\b"
)
NOT_A_CLAIM = re.compile(
    r"(?:(?:so|now|ok|okay|and|but),? )?(?:let\b|(?:we|i)(?:'ll| will| need| must| should)\b"
    r"|(?:note|please|remember|had|otherwise|suppose|without)\b|for (?:example|instance)|e\.g"
    r"|(?:however, )?if (?!(?:we|you|i) (?:\w+ ){0,2}"
    r"(?:add|concat|combin|join|put|take|follow|sum|link|merg|connect|string|extract)))"
)
UNDER_WAY = re.compile(r"\b(?:current(?:ly)?|so far|running (?:total|sum)|partial|intermediate)\b")
CARRIES_ON = re.compile(
    r"(?:next|then|now(?! you)|second|third|after that|continu\w+|initially|first)\b"
)
INSTRUCTS = re.compile(r"\(|(?:add|subtract|multiply|shift|write|carry|take|move|start|update)\b")
LOOKS_BACK = re.compile(r"\b(?:check|verif|confirm|explanation|explain|here's|here is|breakdown)")
LEADING_CLAUSE = re.compile(
    r"^(?:\w+, )?(?:since|because|when|if|as|after|given|with|for|at)\b[^,]*, (?![\"'])"
)
NEXT_CLAUSE = re.compile(
    r",? (?=(?:which|because|since|for|when|where|while|after|given|if|but|although|out of)\b)"
    r"|; (?!then)|, (?=(?:as|with|not|and (?:the|there|it|this))\b)"
)
ASIDE = re.compile(r" \((?=[^()]*[a-z+*,])[^()]*\)(?! ?[-+*=])|, for (?:example|instance)\b.*")
CONDITION = re.compile(
    r" (?:(?:when|where) (?:the )?[a-z_]+(?: time)? is|(?:when|where|at|for|with) [a-z_]+ =)"
    r" \d+\b(?! ?[-+*])"
)
EQUATION = re.compile(r"[-+*x/()\d,. ]+(?:=[-+*x/()\d,. ]+)+")
COUNTED = re.compile(r"(-?[\d,]+) (?!times|plus|minus|x\b|[mb]illion)[a-z][a-z ]*\.?")
COLUMN = re.compile(r"[-+*x/()\d,.= ]+")
ARITHMETIC = re.compile(r"(?<!\d)\d+(?: ?[-+*] ?\d+)+")
# Ends in a number that may be the first operand of a sum still to be written.
OPEN_ENDED = re.compile(r"(?::|\(|gives us) ?-?\d[\d,]*$")
LABELLED = re.compile(r"(?:final |grand )?(?:result|total|count|output|return)(?: [a-z]+){0,4}: ")
GIVES = re.compile(r"\b(?:gives?|yields?|produces?)(?: you| us)? [\"']")
SO_THE_RESULT = re.compile(r", so the (?:final )?result is -?[\d,]+\.$")
CONTINUED = re.compile(r"= ?-?[\d,]+\.?")
ASSERTS = re.compile(r"\b(?:is|are|equals|lands?|shows?)\b|=")
DIGITS = re.compile(r"\d+")
