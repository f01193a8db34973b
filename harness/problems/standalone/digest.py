"""Names a promoted file's operator after its code."""

import hashlib
from pathlib import Path


def folder_digest(folder: Path) -> str:
    """The same in every process, as compiled and exported programs need, and another for each kernel."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        is_built = any(part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts)
        if path.is_file() and not is_built:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
