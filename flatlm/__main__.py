"""flatlm COMMAND [ARGUMENTS]

  train, generate, eval, export, ablate, check, data    as `python COMMAND.py` in a checkout; each has --help
  new DIR                                               write an editable copy of all the code and configs

Several processes: accelerate launch -m flatlm train --config configs/25m.yaml
"""

import runpy
import shutil
import sys
from pathlib import Path

TEMPLATE = Path(__file__).parent  # installed, this file and all the sources lie in a folder named flatlm
COMMANDS = ("train", "generate", "eval", "export", "ablate", "check", "data")


def new(folder: Path) -> int:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        print(f"error: {folder} exists and is not empty. Choose another folder", file=sys.stderr)
        return 2
    ignore = shutil.ignore_patterns("__pycache__", ".git", ".venv", "runs")
    shutil.copytree(TEMPLATE, folder, ignore=ignore, dirs_exist_ok=True)
    print(f"wrote {folder}. In it, try: python train.py")
    return 0


def main() -> int:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in COMMANDS:
        sys.path.insert(0, str(TEMPLATE))  # for their bare imports, in this process only
        sys.argv = [command, *arguments]
        runpy.run_path(str(TEMPLATE / f"{command}.py"), run_name="__main__")
        return 0
    if command == "new" and len(arguments) == 1 and not arguments[0].startswith("-"):
        return new(Path(arguments[0]))
    print(__doc__)
    return 0 if {"-h", "--help"} & {command, *arguments} else 2


if __name__ == "__main__":
    sys.exit(main())
