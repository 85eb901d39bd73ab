"""Builds the native parts of the wheel: the scheduler, the shell launcher and ripgrep."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

RIPGREP_VERSION = "15.2.0"
PROGRAMS = "toolwave/dispatcher/builtin/bin"


class NativeHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if shutil.which("cargo") is None:
            raise SystemExit("Building toolwave needs Rust's cargo; install it with rustup.")
        root = Path(self.root)
        self.scratch = tempfile.TemporaryDirectory()
        scratch = Path(self.scratch.name)
        target = Path(os.environ.get("CARGO_TARGET_DIR", root / "target")).absolute()
        env = os.environ | {
            "CARGO_TARGET_DIR": str(target),
            "CARGO_PROFILE_RELEASE_DEBUG": "false",
            "CARGO_PROFILE_RELEASE_STRIP": "true",
        }

        def run(command: str, *paths: str | Path) -> None:
            crate = root / "crates/scheduler"
            subprocess.run([*command.split(), *paths], cwd=crate, env=env, check=True)

        run("maturin build --release --locked --auditwheel skip -i", sys.executable, "-o", scratch)
        run("cargo build --release --locked -p toolwave-launcher")
        # Built from its makers' source, since they publish no wheel. Cargo skips a second install.
        run(f"cargo install ripgrep@{RIPGREP_VERSION} --locked --root", target / "ripgrep")

        (wheel,) = scratch.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            (library,) = (name for name in archive.namelist() if name.endswith(".so"))
            archive.extract(library, scratch)
        dispatcher = root / "services/dispatcher/src"
        for built, name, source_root in [
            (scratch / library, library, root / "crates/scheduler/python"),
            (target / "release/toolwave-launcher", f"{PROGRAMS}/toolwave-launcher", dispatcher),
            (target / "ripgrep/bin/rg", f"{PROGRAMS}/rg", dispatcher),
        ]:
            if version == "editable":
                placed = source_root / name
                placed.parent.mkdir(exist_ok=True)
                placed.unlink(missing_ok=True)  # Overwriting a loaded library crashes its user.
                shutil.copy(built, placed)
            else:
                build_data["force_include"][str(built)] = name
        build_data["pure_python"] = False
        build_data["tag"] = "-".join(wheel.stem.split("-")[-3:])

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
