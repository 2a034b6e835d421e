"""Start-up hook of lm_eval_tcr, run by `lm_eval_tcr.pth`. Set TCR_NO_HOOK=1 to turn it off.

lm-eval has no plug-in mechanism, so this waits for its modules to load and then hands each to
`lm_eval_tcr.harness.registration`. It runs in every Python process of the environment: it must
import nothing that the interpreter has not loaded already, and must never raise.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

WATCHED = ("lm_eval.models", "lm_eval.tasks", "lm_eval.evaluator", "lm_eval._cli")


class Watcher:
    """A finder that finds nothing itself, and acts once a watched module has been executed."""

    def __init__(self) -> None:
        self.finding: set[str] = set()
        self.broken = False

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        # Another package's finder may delegate as this one does, and so call back into it.
        if name not in WATCHED or name in self.finding:
            return None
        self.finding.add(name)
        try:
            for finder in list(sys.meta_path):
                spec = getattr(finder, "find_spec", lambda *_: None)(name, path, target)
                if spec is not None:
                    self.watch(spec.loader, name)
                    return spec
            return None
        finally:
            self.finding.discard(name)

    def watch(self, loader: "Any", name: str) -> None:
        def execute_then_extend(module: "ModuleType") -> None:
            execute(module)
            if module.__name__ == name:  # a zip file's modules share one loader
                self.extend(name)

        try:
            execute = loader.exec_module
            loader.exec_module = execute_then_extend
        except AttributeError as error:
            self.warn(error)

    def extend(self, name: str) -> None:
        try:
            from lm_eval_tcr.harness.registration import extend_or_warn
        except Exception as error:
            self.warn(error)
        else:
            extend_or_warn(name)

    def warn(self, error: Exception) -> None:
        if not self.broken:
            self.broken = True
            print(
                f"lm_eval_tcr could not be added to lm-eval ({error!r}). "
                "Reinstall it, or set TCR_NO_HOOK=1.",
                file=sys.stderr,
            )


def install() -> None:
    turned_off = os.environ.get("TCR_NO_HOOK", "").lower() not in ("", "0", "false", "no")
    # Python may read a virtual environment's path files twice.
    if not turned_off and not any(isinstance(finder, Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, Watcher())
