"""Where things are: in the user's workspace first, then in the package."""

from dataclasses import dataclass
from pathlib import Path


def packaged(folder: str) -> Path:
    """The package's own `prompts` or `seed_kernels`: inside a wheel, or beside a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "packaged" / folder
    return installed if installed.is_dir() else package.parent / folder


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def settings_file(self) -> Path:
        return self.root / "harness.toml"

    @property
    def candidates(self) -> Path:
        return self.root / "candidates"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def references(self) -> Path:
        return self.root / "references"

    def search_path(self, folder: str) -> tuple[Path, Path]:
        """A file in the workspace overrides the packaged one of its name."""
        return self.root / folder, packaged(folder)
