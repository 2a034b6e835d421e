"""Install the project in a fresh environment, and use it outside the checkout.

    python .ci/try_install.py wheel|git|editable

The environment borrows this one's libraries through a path file, so torch is not installed again.
Python reads no path file in a borrowed folder, so this environment's copy of the project stays out.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACK = ("tasks", "templates", "error_taxonomy", "extra_families")


def run(*command: object, cwd: Path, **variables: str) -> str:
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "TCR_"))}
    done = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=environment | {"PYTHONUTF8": "1"} | variables,
        capture_output=True,
        encoding="utf-8",
    )
    require(done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}")
    return done.stdout


def require(holds: bool, fault: str) -> None:
    if not holds:
        sys.exit(fault)


def build_wheel(work: Path) -> Path:
    # By way of the source distribution, so that it is shown to be whole too.
    run(sys.executable, "-m", "build", "--outdir", work / "dist", ROOT, cwd=work)
    (wheel,) = (work / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = set(archive.namelist())
    claimed = {name.split("/")[0] for name in shipped if ".dist-info/" not in name}
    allowed = {"lm_eval_tcr", "lm_eval_tcr.pth", "_lm_eval_tcr_hook.py"}
    require(claimed == allowed, f"The wheel's top-level names are {sorted(claimed)}")
    wanted = files_in("lm_eval_tcr") | {f"lm_eval_tcr/pack/{n}" for p in PACK for n in files_in(p)}
    require(wanted <= shipped, f"The wheel lacks {sorted(wanted - shipped)}")
    return wheel


def files_in(folder: str) -> set[str]:
    paths = (path for path in (ROOT / folder).rglob("*") if path.is_file())
    return {p.relative_to(ROOT).as_posix() for p in paths if "__pycache__" not in p.parts}


def install(kind: str, work: Path) -> Path:
    """Returns the new environment's folder of programs."""
    venv.create(work / "venv")
    programs = work / "venv" / ("Scripts" if os.name == "nt" else "bin")
    python = programs / ("python.exe" if os.name == "nt" else "python")
    if kind == "wheel":
        source = [build_wheel(work)]
    else:
        source = ["--editable", ROOT] if kind == "editable" else [f"git+{ROOT.as_uri()}"]
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *source, cwd=work)
    site = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=work)
    borrowed = Path(site.strip()) / "borrowed.pth"
    borrowed.write_text(sysconfig.get_path("purelib") + "\n", encoding="utf-8")
    return programs


def use(kind: str, programs: Path, work: Path) -> None:
    python, tcr = programs / "python", programs / "tcr"
    home = run(python, "-c", "import lm_eval_tcr; print(lm_eval_tcr.__file__)", cwd=work).strip()
    expected = ROOT if kind == "editable" else work
    require(Path(home).resolve().is_relative_to(expected), f"The package came from {home}")

    rows = run(tcr, "generate", "parity_nl_3", "--limit", "2", cwd=work).splitlines()
    require([json.loads(row)["hops"] for row in rows] == [3, 3], f"tcr generate wrote {rows}")

    find_model = "from lm_eval.api.registry import get_model; print(get_model('tcr-hf').__name__)"
    require(run(python, "-c", find_model, cwd=work).strip() == "TcrLM", "tcr-hf is not found")

    arguments = ("--model", "dummy", "--tasks", "tcr_paper,objc_7", "--limit", "2")
    table = run(python, "-m", "lm_eval", *arguments, cwd=work)
    for word in ("parity_nl_50", "objc_7", "chain_correct"):
        require(word in table, f"{word} is not in lm-eval's table:\n{table}")


def main() -> None:
    require(sys.argv[1:] in (["wheel"], ["git"], ["editable"]), str(__doc__))
    kind = sys.argv[1]
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder).resolve()
        use(kind, install(kind, work), work)
    print(f"The {kind} install works outside the checkout.")


if __name__ == "__main__":
    main()
