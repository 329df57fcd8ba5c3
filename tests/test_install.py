import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SHORT, SMALL, python


@pytest.mark.slow
def test_the_wheel_trains_outside_the_checkout_and_writes_a_template(tmp_path):
    python("-m", "build", "--wheel", "--outdir", "dist", ROOT)
    python("-m", "pip", "install", "--no-deps", "--target", "site", *Path("dist").glob("*.whl"))
    assert {path.name.split("-")[0] for path in Path("site").iterdir()} == {"bin", "flatlm"}
    env, settings = {"PYTHONPATH": str(tmp_path / "site")}, ["--set", *SMALL, *SHORT]
    Path("model.py").write_text("raise ImportError('the user has a model.py of their own')")
    assert "next: flatlm generate runs/tiny" in python("site/bin/flatlm", "train", *settings, env=env)
    assert python("site/bin/flatlm", "generate", "runs/tiny", "--prompt", "Hi", env=env).startswith("Hi")
    launch = ["-m", "accelerate.commands.launch", "-m", "flatlm", "train", "--config", "configs/3m-char.yaml", "--demo"]
    assert "finished at step 6" in python(*launch, *settings, env=env)
    python("site/bin/flatlm", "new", "mine", env=env)
    python("site/bin/flatlm", "new", "mine", env=env, status=2)
    subprocess.run([sys.executable, "train.py", *settings], cwd="mine", check=True)
    assert all(Path("mine", name).exists() for name in ("runs/tiny/summary.json", "README.md", "flatlm/api.py"))

    for file in ("mine/model.py", "mine/flatlm/layers/fast.py"):
        Path(file).write_text(f"{Path(file).read_text()}print('edited {file}')\n")
    output = python(tmp_path / "site/bin/flatlm", "train", "--dry-run", env=env, cwd="mine/configs")
    assert output.count("edited mine/") == 2

    program = """import flatlm
summary = flatlm.train({"train": {"max_steps": 2}, "eval.max_batches": 1, "log.plot": False})
print(flatlm.ROOT, repr(flatlm.load(summary["folder"]).generate("a", max_tokens=0)))"""
    assert f"{tmp_path}/site/flatlm/template ''" in python("-c", program, env=env)
