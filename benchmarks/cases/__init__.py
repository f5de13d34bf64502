"""The cases. Importing a module registers those in it."""

from . import targets
from .registry import CASES

__all__ = ["CASES", "targets"]
