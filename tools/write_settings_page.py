"""Print docs/settings.md, which is derived from the settings themselves."""

from a2ad.service.settings import GROUPS, default_as_typed, flag

INTRODUCTION = """\
# Settings and limits

A server needs no settings to start. To change one, give `a2ad serve` a flag or a variable.
These do the same:

```text
a2ad serve agent.py --grpc-port 6000
A2AD_GRPC_PORT=6000 a2ad serve agent.py
```

As `grpc_port`, it is also a keyword of `Server` and a key of [`a2ad.toml`](many-agents.md).
A flag or keyword beats the variable, and that beats the file. A switch is turned off by
`--no-name` or `A2AD_NAME=false`. Durations are seconds or `500ms`, `90s`, `15m`, `12h`, `7d`; sizes
are bytes or `16MiB`; a list is a repeated flag, or values with commas. A variable that is nearly a
setting's name is refused as a typing mistake.

The limits are the same on every binding, and a refusal names the one that was passed.
`--max-parts` also bounds `extensions`, `referenceTaskIds` and `acceptedOutputModes`. A page of
ListTasks holds at most 100 tasks. `--retention`, if shorter, also shortens `--dedupe-window`.
"""


def page() -> str:
    lines = [INTRODUCTION]
    for title, group in GROUPS.items():
        lines += [f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        for name, field in group.model_fields.items():
            default = default_as_typed(field)
            lines.append(f"| `{flag(name)}` | {default and f'`{default}`'} | {field.description} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
