import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_a_wheel_built_from_the_sdist_trains_and_samples_elsewhere(pytestconfig, tmp_path):
    """The dependencies are this environment's. `.ci/run` repeats it in a new one."""
    pytest.importorskip("build")

    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    python("-m", "build", "--no-isolation", "--outdir", "dist", pytestconfig.rootpath)
    python("-m", "zipfile", "--extract", *Path("dist").glob("*.whl"), "site")
    found = python("-c", "from revgen.cli.config import CONFIGS; print(CONFIGS)")
    assert Path(found.strip()) == tmp_path / "site/revgen/configs"
    python("-m", "revgen", "train", "experiment=smoke", "data.size=8", "out=run")
    python("-m", "revgen", "sample", "model=run", "n=2", "out=drawn")
    assert len(list(Path("drawn/images").iterdir())) == 2
    assert Path("site/revgen/data/demo/LICENSE").is_file()
