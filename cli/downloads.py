"""Saves an agent's files under names that can do no harm."""

import mimetypes
import re
from collections import Counter
from pathlib import Path

from a2ad.core.errors import SetupError
from a2ad.core.parts import File

_UNSAFE = re.compile(r"[^\w .()+,=@-]")
_STEM_BYTES, _SUFFIX_BYTES = 180, 32


class Downloads:
    """Every file lands directly in `folder`, and none replaces what is there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tries: Counter[str] = Counter()

    def save(self, file: File) -> Path:
        assert file.data is not None
        stem, suffix = _safe_name(file)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            while True:
                self._tries[stem + suffix] += 1
                number = self._tries[stem + suffix]
                path = self._folder / f"{stem}{f'-{number}' if number > 1 else ''}{suffix}"
                try:
                    # "x" also refuses a symbolic link, even one that points nowhere.
                    with path.open("xb") as target:
                        target.write(file.data)
                except FileExistsError:
                    continue
                return path
        except OSError as error:
            raise SetupError(f"cannot save files in {self._folder}: {error.strerror}") from None


def _safe_name(file: File) -> tuple[str, str]:
    last = re.split(r"[/\\]", file.name)[-1]
    # A leading dot would hide the file, and a leading dash would make it a flag.
    name = Path(_UNSAFE.sub("_", last).lstrip(" .-").rstrip(" .") or "file")
    suffix = name.suffix or mimetypes.guess_extension(file.media_type) or ""
    if not name.suffix and suffix == ".bin":
        suffix = ""
    return _clipped(name.stem, _STEM_BYTES), _clipped(suffix, _SUFFIX_BYTES)


def _clipped(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")
