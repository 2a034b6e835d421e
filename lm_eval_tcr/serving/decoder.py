"""Follows a `Rule` through a server, with a thread for each response that is being written."""

import logging
import queue
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from lm_eval_tcr.correction.announcement import announcement
from lm_eval_tcr.correction.record import record_of
from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.correction.rule_decoder import check_suits, parts_of
from lm_eval_tcr.correction.selectors import HeadSelector
from lm_eval_tcr.decoding.decoder import check_lengths
from lm_eval_tcr.decoding.policy import Policy
from lm_eval_tcr.decoding.randomness import default_seed
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.sampling import Sampling
from lm_eval_tcr.decoding.scheduler import OnProgress
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.options import Number, Options, Whole
from lm_eval_tcr.serving.adapters import knockout_name
from lm_eval_tcr.serving.checks import check_server, connect
from lm_eval_tcr.serving.commands import MAX_LOGPROBS
from lm_eval_tcr.serving.endpoint import Endpoint
from lm_eval_tcr.serving.servers import Connection
from lm_eval_tcr.serving.writer import Writer
from lm_eval_tcr.storage.exports import EXPORT_FILE, ExportFile, Reference
from lm_eval_tcr.storage.traces import Response

logger = logging.getLogger(__name__)


class ServerSettings(Options):
    one_of_them: ClassVar[str] = "an argument of tcr-server"

    base_url: str
    max_logprobs: Annotated[Whole, Field(ge=2)] = MAX_LOGPROBS
    num_concurrent: Annotated[Whole, Field(ge=1, le=1024)] | None = None
    max_retries: Annotated[Whole, Field(ge=0)] = 5
    timeout: Annotated[Number, Field(gt=0, le=86_400)] = 300

    @field_validator("base_url")
    @classmethod
    def _is_a_url(cls, url: str) -> str:
        if not url.startswith(("http://", "https://")):
            raise TcrError(f"base_url={url} is not a URL. Write it like http://127.0.0.1:8080.")
        return url


class ServerDecoder:
    """What `RuleDecoder` is to a model in memory. `model` only has that model's two configs."""

    def __init__(self, rule: Rule, options: ServerSettings, model: Any, tokenizer: Any) -> None:
        self.rule, self._options, self._model = rule, options, model
        self.vocabulary = Vocabulary(tokenizer)
        self.detector, self.corrector = parts_of(rule)
        heads = rule.gated_heads(None) if rule.corrects else ()
        self._adapters = [knockout_name(head) for head in heads]
        self._references = _references(rule)
        self._endpoint = Endpoint(options.base_url, options.timeout, options.max_retries)
        self.connect()
        logger.warning("%s", announcement(rule))
        if set(self._adapters) - set(self._references):
            logger.warning(
                "The server's adapters act, but only their names say which heads they knock out. "
                "Give the folder of `tcr export` as the bundle to have that checked."
            )

    def connect(self) -> None:
        """Checks the server, and leaves a hash of its answers in `answers`."""
        self.server = connect(self._endpoint)
        wanted, most = self._options.num_concurrent, self._options.max_logprobs
        self._connections = self.server.connections(wanted, len(self._adapters))
        self.answers = check_server(
            *(self.server, self._connections[0], self.vocabulary),
            *(self._adapters, self._references, most),
        )

    @property
    def seed(self) -> int:
        return default_seed() if self.rule.seed is None else self.rule.seed

    def record(self) -> dict[str, Any]:
        return record_of(self.rule, self.seed) | {"max_logprobs": self._options.max_logprobs}

    def policy(self, gen_kwargs: Mapping[str, Any]) -> Policy:
        eos = self.vocabulary.tokenizer.eos_token_id
        sampling = Sampling.resolve(gen_kwargs, self._model.generation_config, eos)
        select = partial(HeadSelector(self.rule), self.seed)
        return Policy(sampling, self.seed, self.detector, self.corrector, select)

    def check(self, requests: Sequence[Request], context_length: int) -> None:
        check_lengths(requests, min(context_length, self.server.served.context_length or 2**63))
        check_suits(self.rule, requests, self.vocabulary.tokenizer)

    def decode(
        self, requests: Sequence[Request], policy: Policy, _: int, on_progress: OnProgress
    ) -> Iterator[tuple[int, Response]]:
        """Yields each response with its index once it is finished, also after another's failure."""
        free: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        for connection in self._connections:
            free.put(connection)
        failures: list[BaseException] = []

        def respond(index: int) -> tuple[int, Response] | None:
            connection = free.get()
            try:
                return index, self._write(connection, requests[index], policy, index, on_progress)
            except Exception as error:
                failures.append(error)
                self._endpoint.abandoned.set()
                return None
            finally:
                free.put(connection)

        pool = ThreadPoolExecutor(len(self._connections))
        try:
            for done in as_completed([pool.submit(respond, i) for i in range(len(requests))]):
                if finished := done.result():
                    yield finished
        finally:
            self._endpoint.abandoned.set()
            pool.shutdown(cancel_futures=True)
            self._endpoint.abandoned.clear()
        if failures:
            raise failures[0]

    def _write(
        self, connection: Connection, request: Request, policy: Policy, index: int, on: OnProgress
    ) -> Response:
        tau = self.rule.tau if self.rule.detector == "entropy" else None
        size = self._model.config.get_text_config().vocab_size
        writer = Writer(connection, policy, tau, self._options.max_logprobs, size)
        row = Row(request, self.vocabulary, policy.sampling.eos_token_ids)
        response = writer.write(row, partial(on, index, row))
        # Retries outlast a restart, and llama.cpp ignores an adapter that it no longer has.
        if self.server.describe() != self.server.served:
            raise TcrError(
                "The server's model or adapters changed during the run. Start it as before, and "
                "run the command again: the responses in the journal are kept."
            )
        return response


def _references(rule: Rule) -> dict[str, Reference]:
    """Only a bundle from `tcr export` has any."""
    if rule.bundle and (path := rule.bundle.folder / EXPORT_FILE).is_file():
        return ExportFile.read(path).references
    return {}
