"""A version for an agent's code, which tells a deploy from a replay that has gone astray."""

import hashlib
import sys
from pathlib import Path

from ..api.agent import Agent
from ..api.skill import source_of


def version_of(agent: Agent) -> str:
    """A digest of its durable skills, and of the modules loaded from their packages or folders."""
    digest, roots = hashlib.sha256(), set[str]()
    for skill in agent.skills.values():
        if skill.durable:
            function = source_of(skill.function)
            if code := getattr(function, "__code__", None):
                digest.update(f"{skill.id} {code.co_qualname} {code.co_firstlineno}".encode())
                digest.update(_digest_of_file(code.co_filename))
            roots.update(folders_of(function))
    own = {file for root in roots for file in _loaded_from(root)}
    digest.update(b"".join(sorted(map(_digest_of_file, own))))
    return digest.hexdigest()[:16]


def folders_of(function: object) -> list[str]:
    """Those of its package, or else its module's: where the agent's own code is."""
    top = sys.modules.get(str(function.__module__).partition(".")[0])
    return list(getattr(top, "__path__", None) or _folder_of(top))


def _folder_of(module: object) -> list[str]:
    """The neighbours of a lone module in site-packages are not its own."""
    file = getattr(module, "__file__", None)
    return [str(Path(file).parent)] if file and "-packages" not in file else []


def _loaded_from(folder: str) -> list[str]:
    files = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
    return [file for file in files if isinstance(file, str) and is_in(folder, file)]


def is_in(folder: str, file: str) -> bool:
    """Not if it is in a virtual environment there."""
    return file.startswith(folder + "/") and "-packages" not in file[len(folder) :]


def _digest_of_file(file: str) -> bytes:
    try:
        return hashlib.sha256(Path(file).read_bytes()).digest()
    except OSError:  # Code from a string, or from inside an archive.
        return b""
