"""Finds sites: in gold solutions by teacher forcing, and in responses that the model wrote."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

from lm_eval_tcr.alignment import FirstError, align
from lm_eval_tcr.alignment.thinking import with_opening
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.teacher_forcing import ForcedText, TeacherForcing
from lm_eval_tcr.analysis.token_verdicts import Point
from lm_eval_tcr.decoding import token_ends
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.problems.prompts import STOP
from lm_eval_tcr.storage.sites import Site, Trajectory
from lm_eval_tcr.storage.traces import Response

# Fixed text is a site where it is this uncertain, since a trigger could break it there.
LOWEST_TAU = 0.05
_AHEAD = 200


@dataclass
class _Written:
    """A text, and the intact model's likeliest token and entropy at each of its tokens."""

    problem: Problem
    row: Row
    error: FirstError | None = None
    # The ways to mend that error: the text before it, and the right text on from there.
    endings: Sequence[str] = ()
    likeliest: Sequence[int] = ()
    entropy: Sequence[float] = ()

    @property
    def pieces(self) -> list[str]:
        return [state.piece for state in self.row.states[1:]]

    def lead(self, index: int) -> str:
        """The space that the first token holds, if the response's text drops it."""
        is_first = not self.row.states[index].length
        spelled = self.row.vocabulary.text(self.row.tokens[index])
        return " " * (is_first and spelled == " " + self.row.states[index + 1].piece)

    def site(self, index: int, kind: int | None, right: list[int], written: int) -> Site:
        return Site(index, kind, right, written, self.likeliest[index], self.entropy[index])

    def trajectory(self, source: str, sites: list[Site]) -> Trajectory:
        problem, row = self.problem, self.row
        about = (problem.family.name, problem.hops, source, problem.question)
        return Trajectory(*about, list(row.request.tokens), row.tokens, self.pieces, sites)


def gold_trajectories(forcing: TeacherForcing, problems: Sequence[Problem]) -> list[Trajectory]:
    prompted = forcing.prompted
    texts = [_written(prompted, problem) for problem in problems]
    _predict(forcing, texts)
    return [text.trajectory("gold", list(_gold_sites(prompted, text))) for text in texts]


def gold_errors(prompted: PromptedModel, problem: Problem, likeliest: Sequence[int]) -> list[Site]:
    """Where a model errs whose `likeliest` token at each place of the gold solution is known."""
    text = _written(prompted, problem)
    text.likeliest, text.entropy = likeliest, [0.0] * len(likeliest)
    return [site for site in _gold_sites(prompted, text) if site.wrong]


def sample_responses(
    prompted: PromptedModel, problems: Sequence[Problem]
) -> list[list[int] | None]:
    """None for one that ran out of tokens before an answer or an error."""
    requests = [prompted.request(problem) for problem in problems]
    responses = dict(prompted.decoder.decode(requests, prompted.policy, len(requests)))
    return [
        None if _ran_out(problem, request, responses[index]) else responses[index].tokens
        for index, (problem, request) in enumerate(zip(problems, requests, strict=True))
    ]


def _ran_out(problem: Problem, request: Request, response: Response) -> bool:
    if response.stop_reason != "length":
        return False
    result = align(problem, with_opening(request.prompt, response.text), "template")
    return result.error is None and (result.answer is None or result.status == "incomplete")


def response_trajectories(
    forcing: TeacherForcing, problems: Sequence[Problem], responses: Sequence[str | list[int]]
) -> list[Trajectory]:
    """Only for responses that are right or have a first error. Each ends at that error."""
    prompted, texts = forcing.prompted, []
    for problem, response in zip(problems, responses, strict=True):
        text = _written(prompted, problem, response)
        result = align(problem, "".join(text.pieces).split(STOP[0])[0], "template")
        if result.error:
            text.error = result.error
            index, text.endings = _first_wrong_token(text, result.error)
            text.row.rewind(index + 1)
        if result.status in ("correct", "error"):
            texts.append(text)
    if texts:
        _predict(forcing, texts)
    trajectories = [
        text.trajectory("sampled", list(_response_sites(prompted, text))) for text in texts
    ]
    # An error whose right token can't be spelled must not pass for a right response.
    pairs = zip(trajectories, texts, strict=True)
    return [trajectory for trajectory, text in pairs if trajectory.first_error or not text.error]


def _written(
    prompted: PromptedModel, problem: Problem, text: str | list[int] | None = None
) -> _Written:
    """With no text, the gold solution."""
    request = prompted.request(problem)
    row = Row(request, prompted.vocabulary, ())
    if text is None:
        text = prompted.solution_tokens(request, problem)
    for token in prompted.tokens_after(request, text) if isinstance(text, str) else text:
        row.push(token)
    return _Written(problem, row)


def _predict(forcing: TeacherForcing, written: list[_Written]) -> None:
    texts = [ForcedText.predicting(text.row.request.tokens, text.row.tokens) for text in written]
    likeliest, entropy = [], []
    for scores in forcing.scores(texts, forcing.states(texts, [None])[0]):
        likeliest += scores.likeliest
        entropy += scores.entropy
    start = 0
    for text in written:
        stop = start + len(text.row.tokens)
        text.likeliest, text.entropy = likeliest[start:stop], entropy[start:stop]
        start = stop


def _walk(text: _Written, right_text: str) -> Iterator[tuple[int, Point, str, str]]:
    """Each token's index, the point before it, its text, and the right text from there."""
    point = Point.start(text.problem, text.row.vocabulary)
    for index, piece in enumerate(text.pieces):
        if piece and not text.row.states[index].unfinished:
            yield index, point, piece, right_text[point.offset : point.offset + _AHEAD]
        point = point.after(piece)


def _gold_sites(prompted: PromptedModel, text: _Written) -> Iterator[Site]:
    """A token that is not right but only leaves the template is no site."""
    for index, point, piece, ahead in _walk(text, "".join(text.pieces)):
        token, lead = text.likeliest[index], text.lead(index)
        if token in (right := prompted.tokens_that_begin(lead + ahead)):
            kind = point.possible_error_type(piece, ahead)
            if kind or text.entropy[index] > LOWEST_TAU:
                yield text.site(index, kind, right, token)
            continue
        wrong = text.row.text_if_pushed(index, token)
        if kind := point.error_type(wrong, ahead):
            right = sorted(
                {text.row.tokens[index], *_repairs(prompted, lead + wrong, lead + ahead)}
            )
            yield text.site(index, kind, right, token)


def _response_sites(prompted: PromptedModel, text: _Written) -> Iterator[Site]:
    error, tokens = text.error, text.row.tokens
    endings = text.endings or ["".join(text.pieces)]
    for index, point, piece, ahead in _walk(text, endings[0]):
        lead = text.lead(index)
        if error and index == len(tokens) - 1:
            right = {
                token
                for ending in endings
                for token in _repairs(prompted, lead + piece, lead + ending[point.offset :])
            }
            # "1,234" for 1235 parts from it at the comma, which is no error.
            if right and not (piece == "," and "," in error.found):
                yield text.site(index, error.type, sorted(right), tokens[index])
        elif kind := point.possible_error_type(piece, ahead):
            right_tokens = {tokens[index], *prompted.tokens_that_begin(lead + ahead)}
            yield text.site(index, kind, sorted(right_tokens), tokens[index])


def _repairs(prompted: PromptedModel, wrong: str, right_text: str) -> list[int]:
    """A token that stops short of the difference repairs nothing, unless none reaches it."""
    agreeing = _agreeing(wrong, right_text)
    reaching = prompted.tokens_that_begin(right_text, agreeing + 1)
    return reaching or prompted.tokens_that_begin(right_text[:agreeing], max(agreeing, 1))


def _agreeing(first: str, second: str) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0].lower() == pair[1].lower(), pairs))


def _right_endings(problem: Problem, written: str, error: FirstError) -> list[str]:
    """The response with its error mended, and what closes the value: "15" is mended by "."."""
    before = written[: error.start]
    # A value may stand twice in a hop: the text before it tells which is meant.
    closings: list[tuple[int, str]] = []
    gaps_after = [*(step.gap for step in problem.trace[1:]), "\n\n"]
    for step, gap_after in zip(problem.trace, gaps_after, strict=True):
        if step.text == error.expected:
            if before.endswith(label := f"{step.number}. "):
                return [before + step.text.removeprefix(label)]
            # The right step may stand after the template's gap, or after the one that was written.
            after_gap = before.rstrip() + step.gap
            return [start + step.text for start in (before, after_gap) if start.startswith(before)]
        for version in step.versions() if step.hop == error.hop else ():
            texts = [text for text, _ in version.pieces()]
            for index, (piece, slot) in enumerate(version.pieces()):
                kinds = problem.family.taxonomy.types_of(step.form.name, slot.name) if slot else ()
                if piece == error.expected and any(kind.number == error.type for kind in kinds):
                    alike = _agreeing("".join(texts[:index])[::-1], before[::-1])
                    closings.append((alike, "".join(texts[index:]) + gap_after))
    return [before + max(closings, default=(0, error.expected))[1]]


def _first_wrong_token(text: _Written, error: FirstError) -> tuple[int, list[str]]:
    """Its index, and the right endings. It may be the one before the first wrong character."""
    pieces, vocabulary = text.pieces, text.row.vocabulary
    written, ends = "".join(pieces), list(accumulate(map(len, pieces)))
    if error.start in ends:
        index, before = ends.index(error.start), written[: error.start]
        joins = token_ends.joins_line_breaks(vocabulary, pieces[index])
        gap = token_ends.wrong_gap(text.problem, before) if joins else None
        if gap and gap.due.text == error.expected:
            return index, [before.rstrip("\n") + gap.due.gap + gap.due.text]
    endings = _right_endings(text.problem, written, error)
    agreeing = _agreeing(written, endings[0])
    if agreeing in ends and "," not in error.found:
        index = ends.index(agreeing)
        went_on = token_ends.rest_of_run(pieces[index], written[agreeing:])
        if not went_on and token_ends.stops_short(vocabulary, pieces[index], endings[0][agreeing:]):
            return index, endings
    return bisect_right(ends, agreeing), endings
