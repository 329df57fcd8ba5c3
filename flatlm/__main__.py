"""flatlm COMMAND [ARGUMENTS]

  train, generate, eval, export, pipeline,    the same as `python COMMAND.py` in a checkout; each has --help
  ablate, scale, check, data
  new DIR                                     write an editable copy of all the code and configs
  new DIR --core                              write a copy with only the code that pretraining needs

Inside such a copy, the commands run the copy's code.
To train with several processes: accelerate launch -m flatlm train --config FILE
"""

import os
import runpy
import shutil
import sys
from pathlib import Path

from flatlm.common.files import PACKAGE, ROOT
from flatlm.shipped import TO_ADD_EXTENSIONS, extension_of, package_files, template_files

COMMANDS = ("train", "generate", "eval", "export", "ablate", "scale", "check", "data", "pipeline")


def new(folder: Path, core: bool = False) -> int:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        print(f"error: {folder} exists and is not empty. Choose another folder", file=sys.stderr)
        return 2
    copies = {ROOT / name: folder / name for name in template_files(ROOT)}
    copies |= {PACKAGE / name: folder / "flatlm" / name for name in package_files(PACKAGE)}
    for source, copy in copies.items():
        if core and extension_of(copy.relative_to(folder)):
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    print(f"wrote {folder}. In it, try: python train.py")
    if core:
        absent = ", ".join(f"{name}.py" for name in COMMANDS if extension_of(Path(f"{name}.py")))
        print(f"This copy only pretrains and generates. It has no post-training, and no {absent}")
    return 0


def enclosing_fork() -> Path | None:
    """Return the copy of flatlm that contains the working directory, or None if there is none."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if all((folder / name).is_file() for name in ("train.py", "config_io.py", "pretrained.py")):
            return folder
    return None


def run_command(command: str, arguments: list[str]) -> None:
    root = enclosing_fork() or ROOT
    if not (root / f"{command}.py").is_file():
        sys.exit(f"error: the flatlm copy in {root} has no {command}.py. {TO_ADD_EXTENSIONS}")
    if root != ROOT:
        print(f"running the code in {root}", file=sys.stderr)
        for name in [name for name in sys.modules if name.partition(".")[0] == "flatlm"]:
            del sys.modules[name]  # so that the fork's own flatlm package is imported
    sys.path.insert(0, str(root))
    sys.argv = [command, *arguments]
    os.environ["FLATLM_COMMAND"] = command  # makes messages suggest `flatlm train`, not `python train.py`
    runpy.run_path(str(root / f"{command}.py"), run_name="__main__")


def main() -> int:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in COMMANDS:
        run_command(command, arguments)
        return 0
    folders = [argument for argument in arguments if argument != "--core"]
    if command == "new" and len(folders) == 1 and not folders[0].startswith("-"):
        return new(Path(folders[0]), core="--core" in arguments)
    print(__doc__)
    return 0 if {"-h", "--help"} & {command, *arguments} else 2


if __name__ == "__main__":
    sys.exit(main())
