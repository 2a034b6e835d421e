"""`tcr export`: a bundle's knockouts as peft adapters, for a server."""

from pathlib import Path
from typing import Annotated

import typer

from lm_eval_tcr.cli import model_options as options
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.paths import check_writable

# The others belong to a run, and a bundle has no place for them.
_EXPORTED_SETTINGS = {"bundle", "transfer", "combine", "heads", "selector", "tau", "scope"}


def command(
    model: options.Model,
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    bundle: Annotated[
        str | None, typer.Option(help="A folder or a name; else the model's shipped bundle.")
    ] = None,
    gguf: Annotated[
        bool,
        typer.Option("--gguf", help="Also convert the adapters and a SmolLM2 model for llama.cpp."),
    ] = False,
    gguf_base: Annotated[
        Path | None,
        typer.Option(help="Also convert the adapters for llama.cpp, to go with this GGUF model."),
    ] = None,
    scales: Annotated[
        bool,
        typer.Option("--scales", help="Also write the learned scales, which is not exact."),
    ] = False,
    model_args: options.ModelArgs = "",
) -> None:
    """Write each of a bundle's knockouts as a peft adapter, and print how to serve them."""
    out = out.expanduser().absolute()
    gguf_base = gguf_base and gguf_base.expanduser().absolute()
    if gguf and gguf_base:
        raise TcrError("--gguf converts the model, and --gguf-base names one. Give only one.")
    if "," in str(out):
        raise TcrError("lm_eval can't load a path with a comma in it. Give another --out.")
    check_writable(out, "--out", folder=True)
    if any(out.iterdir()):
        raise TcrError(f"--out {out} is not empty. Name a new folder.")

    from lm_eval_tcr.correction.settings import Settings
    from lm_eval_tcr.serving import commands, gguf_files, limits
    from lm_eval_tcr.serving.export import export

    given = options.parse_arguments("--model-args", model_args)
    if bundle is not None and given.setdefault("bundle", bundle) != bundle:
        raise TcrError("The bundle is named twice. Leave it out of --model-args.")
    chosen = {name: given.pop(name) for name in Settings.names() if name in given}
    settings = Settings(**chosen)
    limits.check_settings(settings)
    if unused := chosen.keys() - _EXPORTED_SETTINGS:
        raise TcrError(f"`{min(unused)}` is not part of an export. Give it to tcr-server.")
    if given.get("peft") or given.get("delta"):
        raise TcrError("A server adds one adapter to a whole model. Merge and save yours first.")
    if gguf_base:
        gguf_files.architecture_of(gguf_base)  # A mistake is named before the model loads.
    loading = [
        item for item in model_args.split(",") if item.partition("=")[0].strip() not in chosen
    ]
    loaded, _ = options.load_plain_model(model, ",".join(loading))
    written = export(
        loaded.model, loaded.tokenizer, settings, out, scales=scales, gguf=gguf, gguf_base=gguf_base
    )
    text = commands.instructions(written)
    (out / "README.md").write_text(text, encoding="utf-8")
    print(text, end="")
