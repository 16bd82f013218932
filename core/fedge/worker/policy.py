"""Which job code a daemon's owner lets run, and whether it is confined."""

import re
from pathlib import Path
from typing import Annotated, Literal

from fedge.errors import BadInput
from fedge.files import make_folder, sync, write_durably
from fedge.settings.built_in import BUILT_IN
from fedge.settings.schema import AnyCase, Settings
from fedge.worker.sandbox import landlock_version

APPROVED_FOLDER = "approved"


class CodePolicy(Settings):
    """The keys that agent.toml and coordinator.toml share."""

    code: Annotated[Literal["any", "approved", "builtin"], AnyCase] = "any"
    sandbox: bool = True
    sandbox_readable: list[Path] = []

    @property
    def confines(self) -> bool:
        return self.sandbox and landlock_version() > 0

    def refusal(self, task: str, digest: str, state_dir: Path, command: str) -> str | None:
        """Why this bundle may not run here, and what its owner can do; None if it may."""
        if task in BUILT_IN:
            return None
        if self.code == "builtin":
            return "the owner allows built-in tasks only"
        if (self.code == "any" and self.confines == self.sandbox) or (state_dir / APPROVED_FOLDER / digest).exists():
            return None
        if self.code == "approved":
            return f"the owner has not approved this code: `{command} approve {digest}`"
        return (
            f"this kernel has no Landlock to confine job code; its owner can run `{command} approve {digest}`, "
            "or set sandbox = false"
        )


def approved(state_dir: Path) -> list[str]:
    return [path.name for path in (state_dir / APPROVED_FOLDER).glob("[0-9a-f]" * 64)]


def withdraw_approval(state_dir: Path, digest: str) -> None:
    (state_dir / APPROVED_FOLDER / digest).unlink(missing_ok=True)
    sync(state_dir / APPROVED_FOLDER)


def approve(state_dir: Path, digest: str) -> None:
    digest = digest.strip().lower()
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise BadInput(f"{digest!r} is not a job's hash: give all 64 digits, as `fedge job show` prints them")
    make_folder(state_dir / APPROVED_FOLDER)
    write_durably(state_dir / APPROVED_FOLDER / digest, b"")
