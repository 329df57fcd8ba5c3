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
    assert all(Path("mine", name).exists() for name in ("runs/tiny/summary.json", "README.md", "__main__.py"))
