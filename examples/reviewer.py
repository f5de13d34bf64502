"""Reviews Python source: `a2ad serve examples/reviewer.py`.

It shows typed input and output, whose schemas are published in the card, and a `def` skill.
"""

import ast
from collections.abc import Iterator

from pydantic import BaseModel, Field

from a2ad import Agent, Run

agent = Agent("Reviewer", "Finds common mistakes in Python source.")


class Submission(BaseModel):
    source: str = Field(description="The text of one Python module.")
    ignore: list[str] = Field([], description="Rules to leave out.")


class Finding(BaseModel):
    line: int
    rule: str
    message: str


class Review(BaseModel):
    findings: list[Finding]


def mistakes(tree: ast.AST) -> Iterator[tuple[int, str, str]]:
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in ast.walk(tree):
        match node:
            case ast.ExceptHandler(type=None):
                yield node.lineno, "bare-except", "This also catches Ctrl-C; name the exception."
            case ast.arguments():
                for default in (*node.defaults, *node.kw_defaults):
                    if isinstance(default, ast.List | ast.Dict | ast.Set):
                        yield default.lineno, "mutable-default", "All calls share this default."
            case ast.Call(func=ast.Name(id="eval" | "exec" as name)):
                yield node.lineno, "dynamic-code", f"{name}() runs whatever it is given."
            case ast.Compare(ops=[ast.Eq() | ast.NotEq()], comparators=[ast.Constant(value=None)]):
                yield node.lineno, "none-comparison", "Compare with None by `is`."
            case ast.Import() | ast.ImportFrom() if getattr(node, "module", "") != "__future__":
                for alias in node.names:
                    name = alias.asname or alias.name.partition(".")[0]
                    if name not in used and name != "*":
                        yield node.lineno, "unused-import", f"{name} is never used."


@agent.skill(timeout=30)
def review(run: Run, submission: Submission) -> Review:
    """Review one Python module, without running it."""
    try:
        found = sorted(mistakes(ast.parse(submission.source.removeprefix("\ufeff"))))
    except (SyntaxError, ValueError, RecursionError) as error:
        found = [(getattr(error, "lineno", None) or 1, "syntax-error", str(error.args[0]))]
    return Review(
        findings=[
            Finding(line=line, rule=rule, message=message)
            for line, rule, message in found
            if rule not in submission.ignore
        ]
    )
