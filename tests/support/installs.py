"""Installs the package as a user would, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAUNCH = ROOT / "launch"


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@dataclass(frozen=True)
class Install:
    home: Path

    @property
    def env(self):
        return {"PATH": f"{self.home}/bin:{os.environ['PATH']}", "PYTHONPATH": ""}

    def command(self, *words):
        return ["env", "-C", str(self.home), *map(str, words)]

    def run(self, *words):
        return run(*self.command(*words), env=os.environ | self.env)


def copy_of_source(folder):
    """The working tree, so that changes are tested before they are committed."""
    shutil.copytree(ROOT / "nixl_connector", folder / "nixl_connector")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(kind, folder):
    """vLLM and the other dependencies are borrowed from the tests' environment, but not its .pth files."""
    source, home = copy_of_source(folder / "source"), folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", home)
    (site_packages,) = home.glob("lib/python*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip, offline = [home / "bin/python", "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if kind == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", folder, source)
        (requirement,) = folder.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Test"]):
            run(*git, *words)
        requirement = f"git+file://{source}"
    run(*pip, "install", *offline, "--ignore-installed", requirement)
    shutil.rmtree(source)
    return Install(home)
