"""Finds the spans of a pass that begin with the same text, whose keys need be read only once."""

from dataclasses import dataclass

from lm_eval_tcr.runtime.caches import Span, common_length

SHORTEST_PREFIX = 64


@dataclass(frozen=True)
class Siblings:
    """Spans whose caches agree on the first `length` positions."""

    members: list[Span]
    length: int


def find_siblings(spans: list[Span]) -> list[Siblings]:
    """Each span is in one group. Those that share too little are together, with a length of 0."""
    groups: dict[object, list[Span]] = {}
    for span in spans:
        if _shareable(span) >= SHORTEST_PREFIX:
            groups.setdefault((span.gate, *span.context.tokens[:SHORTEST_PREFIX]), []).append(span)
    siblings = [Siblings(group, _shared(group)) for group in groups.values() if len(group) > 1]
    grouped = {span for each in siblings for span in each.members}
    rest = [span for span in spans if span not in grouped]
    return [*siblings, Siblings(rest, 0)] if rest else siblings


def _shared(spans: list[Span]) -> int:
    first = spans[0].context.tokens
    return min(min(_shareable(span), common_length(first, span.context.tokens)) for span in spans)


def _shareable(span: Span) -> int:
    """Under a gate on the response, the same tokens have other keys after another prompt."""
    on_response = span.gate is not None and span.gate.scope == "response"
    return min(span.start, span.context.response_from if on_response else span.context.shareable)
