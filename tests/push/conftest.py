from tests.support.push_fixtures import agent, hook, names, receiver, start, store

__all__ = ["agent", "hook", "names", "receiver", "start", "store"]
