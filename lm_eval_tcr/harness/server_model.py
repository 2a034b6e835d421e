"""`--model tcr-server`: `tcr-hf` with the weights left to a server that holds the knockouts."""

import os
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from typing import Any

from transformers import GenerationConfig

from lm_eval_tcr.correction.bundle_choice import named_bundle
from lm_eval_tcr.correction.bundles import load_bundle
from lm_eval_tcr.correction.record import EarlierRun
from lm_eval_tcr.correction.resolve import resolve
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness.model import TcrLM
from lm_eval_tcr.runtime.architecture import check_architecture
from lm_eval_tcr.serving import limits
from lm_eval_tcr.serving.decoder import ServerDecoder, ServerSettings

# Those of `hf` that bear on the prompt or on the scored text.
_HF_NAMES = (
    *("revision", "subfolder", "tokenizer", "use_fast_tokenizer", "trust_remote_code"),
    *("add_bos_token", "prefix_token_id", "max_length"),
    *("think_end_token", "enable_thinking", "chat_template_args"),
)
_LOCAL_SETTINGS = ("drafts", "fast_linear", "branch_memory")
# lm-eval's command adds the first three, and a `config.tcr` has the others.
_IGNORED = ("device", "batch_size", "max_batch_size", "server", "served_model")


class ServerLM(TcrLM):
    """Reads only the config and the tokenizer of `pretrained`, which is the bundle's by default."""

    def __init__(self, pretrained: Any = None, **arguments: Any) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise TcrError("tcr-server runs in one process. Start it without accelerate launch.")
        given = {name: value for name, value in arguments.items() if name not in _IGNORED}
        options = {name: given.pop(name) for name in ServerSettings.names() if name in given}
        _check(EarlierRun.split(given)[1])
        self._options = ServerSettings(**options)
        if pretrained is None and given.get("bundle") is None:
            raise TcrError("Name the server's model: give the folder of `tcr export` as `bundle`.")
        name = pretrained or load_bundle(str(given["bundle"])).model.name
        super().__init__(name, device="cpu", dtype="auto", **given)

    def _create_model(self, pretrained: str, revision: str, subfolder: str, **_: Any) -> None:  # type: ignore[override]
        generation = GenerationConfig.from_model_config(self.config)
        with suppress(OSError):  # As in transformers, a model need not have the file.
            generation = GenerationConfig.from_pretrained(
                pretrained, revision=revision, subfolder=subfolder
            )
        self._model = SimpleNamespace(
            config=self.config, generation_config=generation, name_or_path=pretrained, to=id
        )

    def _attach_decoder(self, given: dict[str, Any]) -> None:
        layout = check_architecture(self.config, bool(self.hf_arguments.get("trust_remote_code")))
        if layout is None:
            raise TcrError(f"transformers can't lay out the heads of {self.model.name_or_path}.")
        shape = layout.layer_count, layout.head_count
        rule = resolve(self._settings, named_bundle(self._settings, self.model.name_or_path, shape))
        limits.check_rule(rule)
        self.decoder: Any = ServerDecoder(rule, self._options, self.model, self.tokenizer)
        if hasattr(self.decoder.detector, "prepare"):
            about = SimpleNamespace(tokenizer=self.tokenizer, settings=self.decoder.record())
            self.decoder.detector.prepare(about)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        raise TcrError("tcr-server only generates text. Use local-completions for this task.")

    loglikelihood_rolling = loglikelihood

    def _begin_evaluation(self) -> None:
        if self._reported:
            self.decoder.connect()  # It may have been started again with another model.
        super()._begin_evaluation()

    def identity(self) -> dict[str, Any]:
        """The server's address is left out, so that a run can resume on another."""
        return self.decoder.record() | {
            "server": self.decoder.server.name,
            "weights": self.decoder.answers,
            "tokenizer": digest(sorted(self.tokenizer.get_vocab().items()), self.add_bos_token),
            "think_end_token": self.think_end_token,
        }

    def _about_the_weights(self) -> tuple[dict[str, Any], dict[str, Any]]:
        server = self.decoder.server
        about = {"base_url": self._options.base_url, "server": server.name}
        return about | {"served_model": server.served.model}, {}

    def _precision(self) -> Any:
        return nullcontext()


def _check(arguments: dict[str, Any]) -> None:
    settings = [name for name in Settings.names() if name not in _LOCAL_SETTINGS]
    known = [*settings, *_HF_NAMES, "trace", "journal"]
    if unknown := arguments.keys() - set(known):
        raise ServerSettings.unknown(min(unknown), known)
    limits.check_settings(Settings(**{n: v for n, v in arguments.items() if n in settings}))
