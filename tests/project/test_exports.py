"""The names that `a2ad` imports on first use."""

import subprocess
import sys


def test_no_public_name_loads_a_second_copy_of_its_module():
    program = """
from a2ad import *
import sys
files = [module.__file__ for name, module in sys.modules.items() if name.startswith("a2ad")]
print(sorted({file for file in files if files.count(file) > 1}))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
