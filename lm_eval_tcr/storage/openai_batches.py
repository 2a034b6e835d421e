"""The files of OpenAI's Batch API: requests in one, results in another, joined by `custom_id`."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lm_eval_tcr.errors import TcrError, first_fault
from lm_eval_tcr.storage.chat import Generation, Message, Part, question_in
from lm_eval_tcr.storage.formats import Stored
from lm_eval_tcr.storage.records import BadRow, Record, read_records


class _Request(Stored):
    """The body for /v1/chat/completions, /v1/responses or /v1/completions."""

    messages: list[Message] | None = None
    input: list[Message] | str | None = None
    prompt: list[str] | str | None = None
    n: int | None = None
    echo: bool | None = None


class _Choice(Stored):
    index: int | None = None
    message: Message | None = None
    text: str = ""
    finish_reason: str | None = None


class _Item(Stored):
    type: str
    content: list[Part] | None = None
    summary: tuple[Part, ...] = ()


class _Body(Stored):
    choices: tuple[_Choice, ...] = ()
    output: list[_Item] | None = None
    status: str | None = None
    incomplete_details: dict[str, Any] | None = None
    error: Any = None


class _Response(Stored):
    status_code: int = 200
    body: _Body | None = None


class _Result(Stored):
    custom_id: str
    response: _Response | None = None
    error: Any = None


def is_batch_line(fields: dict[str, Any]) -> bool:
    failed = fields.get("error") is not None and "question" not in fields
    is_result = failed or isinstance(fields.get("response"), dict)
    return "custom_id" in fields and (is_result or _is_only_a_request(fields))


def _is_only_a_request(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("body"), dict) and not fields.keys() & {"response", "error"}


def read_requests(path: Path) -> Iterator[Record]:
    for record in read_records(path, ("custom_id", "body")):
        if isinstance(record, BadRow):
            raise TcrError(str(record))
        if not _is_only_a_request(record.fields):
            raise TcrError(f"{record.place}: not a request; --requests takes the batch's input")
        yield record


def read_batch(
    records: Iterable[Record | BadRow], notify: Callable[[str], None]
) -> Iterator[Generation | BadRow]:
    """The records are the results, in any order, with or without their requests among them."""
    requests: dict[str, Record] = {}
    results: list[Record | BadRow] = []
    for record in records:
        if isinstance(record, BadRow) or not _is_only_a_request(record.fields):
            results.append(record)
            continue
        label = str(record.fields.get("custom_id"))
        if requests.setdefault(label, record).fields != record.fields:
            raise TcrError(f"{record.place}: two requests have the custom_id {label!r:.80}")
    if not results:
        raise TcrError("this is a batch's input; give its output, and this file as --requests")
    seen, answered = set(), set()
    for result in results:
        if isinstance(result, BadRow):
            yield result
            continue
        seen.add(label := str(result.fields.get("custom_id")))
        try:
            if requests and label not in requests:
                raise TcrError(f"no request has the custom_id {label!r:.80}")
            fields = (requests[label].fields if requests else {}) | result.fields
            generations = list(_generations(Record(result.place, fields)))
            if label in answered:
                raise TcrError(f"an earlier result has the custom_id {label!r:.80}")
            answered.add(label)
            yield from generations
        except ValidationError as error:
            yield BadRow(result.place, f"not a batch's request or result: {first_fault(error)}")
        except TcrError as error:
            yield BadRow(result.place, str(error))
    if missing := len(requests.keys() - seen):
        notify(f"warning: {missing} requests have no result; see the batch's error file.")


def _generations(record: Record) -> Iterator[Generation]:
    result = _Result.model_validate(record.fields)
    response = result.response or _Response()
    body = response.body or _Body()
    if (error := result.error or body.error) or response.status_code != 200:
        cause = error.get("message", error) if isinstance(error, dict) else error
        raise TcrError(f"the request failed: {cause or response.status_code!r:.200}")
    choices = body.choices if body.output is None else (_as_choice(body, body.output),)
    if not choices:
        raise TcrError("the result holds no reply")
    request = _Request.model_validate(record.fields.get("body") or {})
    for position, choice in enumerate(choices):
        repeat = position if choice.index is None else choice.index
        prompt = request.prompt
        if isinstance(prompt, list):  # each prompt has n choices in a row
            which, repeat = divmod(repeat, request.n or 1)
            if not 0 <= which < len(prompt):
                raise TcrError("the result has more choices than its request asks for")
            prompt = prompt[which]
        cut_off = choice.finish_reason == "length" if choice.finish_reason else None
        text = choice.text.removeprefix(prompt) if prompt and request.echo else choice.text
        row = {
            "id": result.custom_id,
            "response": choice.message.response(cut_off) if choice.message else text,
        }
        if asked := request.messages or request.input or prompt:
            row = {"question": question_in(asked), "prompt": prompt or "", **record.fields, **row}
        yield Generation(record.place, record.fields | row, repeat, cut_off)


def _as_choice(body: _Body, items: list[_Item]) -> _Choice:
    """The Responses API gives one reply, as a list of reasoning, messages and tool calls."""
    if body.status not in (None, "completed", "incomplete"):
        raise TcrError(f"the response has the status {body.status!r:.40}")
    said = (item for item in items if item.type in ("reasoning", "message"))
    parts = [part for item in said for part in item.content or item.summary]
    cut_off = (body.incomplete_details or {}).get("reason") == "max_output_tokens"
    return _Choice(message=Message(content=parts), finish_reason="length" if cut_off else "stop")
