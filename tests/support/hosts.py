"""Environments in which a2ad is installed beside a framework."""

from tests.support.environments import ROOT, python_environment

FRAMEWORKS = {
    "adk": ["google-adk[a2a]==2.17.1"],
    "langgraph": ["langgraph==1.3.6", "langgraph-checkpoint-sqlite==3.2.0"],
    "microsoft": ["agent-framework-a2a==1.0.0b261112", "agent-framework-core==1.26.0"],
    # Strands is on the 0.3 SDK, so this is also where other 0.3 executors run.
    "strands": ["strands-agents[a2a]==1.72.0", "a2a-sdk==0.3.26"],
}


def a2ad_beside(framework):
    """The `a2ad` command of that environment."""
    python = python_environment(
        framework, *FRAMEWORKS[framework], "--editable", f"{ROOT}[postgres]"
    )
    return (str(python), "-m", "a2ad")
