"""The task engine: everything that happens to a task, whatever the binding and the store.

A message comes in through `intake`, becomes a `LiveTask` whose changes the `Committer` writes, and
is run as a `Turn` by the `Scheduler`. Committed events go out through `feeds`.
"""
