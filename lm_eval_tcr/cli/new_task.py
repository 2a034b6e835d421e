"""`tcr new-task`: a working family in the user's folder."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from lm_eval_tcr.errors import TcrError


def command(
    name: Annotated[str, typer.Argument(help="The family's name, such as card_swaps.")],
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir", help="The task pack. Default: the first in TCR_TASK_PATH, or else this folder."
        ),
    ] = None,
) -> None:
    """Write the three files of a new task family, ready to run and to edit."""
    from lm_eval_tcr.problems import discovery, loading

    loading.check_name(name)
    packs, here = discovery.user_packs(), Path.cwd().resolve()
    default = packs[0] if packs and here not in packs else here
    pack = folder.expanduser().resolve() if folder else default
    files = loading.files_of(pack, name)
    if taken := [path for path in files if path.exists()]:
        raise TcrError(f"{taken[0]} already exists; choose another name, or remove it first")
    if (other_pack := discovery.locations()[0].get(name)) not in (None, discovery.extra_pack()):
        raise TcrError(f"{other_pack} already has a family {name}; choose another name")

    scaffold = Path(loading.__file__).parent / "scaffold"
    written = []
    try:
        for part, path in files._asdict().items():
            path.parent.mkdir(parents=True, exist_ok=True)
            written.append(path)  # First, since a full disk leaves a part of the file.
            path.write_bytes((scaffold / f"{part}.txt").read_bytes())
    except OSError as error:
        for path in written:
            with suppress(OSError):
                path.unlink()
        raise TcrError(f"can't write in {pack} ({error.strerror}); choose another --dir") from None
    print(*files, sep="\n")
    if pack not in (*packs, discovery.built_in_pack()):
        print(f"Add {pack} to the environment variable {discovery.PATH_VARIABLE}.", file=sys.stderr)
    print(f"Then try: tcr check {name}, and tcr generate {name}_3 --limit 1", file=sys.stderr)
