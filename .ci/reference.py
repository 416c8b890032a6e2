"""Print the command reference from the commands' own help: `make docs` saves it as docs/commands.md."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator

import click

from lidarseg.cli.main import lidarseg

INTRODUCTION = """\
<!-- Made by `make docs` from the commands' help. -->
# Commands

- Results go to stdout, and with `--json` nothing else does. Progress and notices go to stderr.
- The exit status is 0 on success, 1 on failure (also of one file in a batch) and 2 on a usage error.
- `-` is standard input or output. Lengths are meters, whatever the file's unit.
- With a directory or several inputs, `-o` is a directory. It is made if its parent exists, and files keep their names.

| Variable | Effect |
|---|---|
| `LIDARSEG_MODEL` | The model, where `--model` is not given |
| `LIDARSEG_SCRATCH` | The default for `--scratch` |
| `LIDARSEG_THREADS` | How many cores to use. Default: all that the process may run on |
| `NO_COLOR` | No colors |
| `LIDARSEG_PROGRESS` | `lines` prints progress as plain lines, for programs that show it themselves |

For Tab completion in bash: `eval "$(_LIDARSEG_COMPLETE=bash_source lidarseg)"`."""
MIN_SHARED_COMMANDS = 6  # an option of this many commands is described once

Option = tuple[str, str]


def list_commands(context: click.Context) -> Iterator[click.Context]:
    if not isinstance(group := context.command, click.Group):
        yield context
        return
    for name in group.list_commands(context):
        yield from list_commands(click.Context(group.get_command(context, name), context, name))


def list_options(context: click.Context) -> list[Option]:
    return [record for param in context.command.params if (record := param.get_help_record(context))]


def format_table(rows: list[Option]) -> str:
    cells = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(["| Option | Effect |", "|---|---|", *(f"| `{name}` | {effect} |" for name, effect in cells)])


def format_section(context: click.Context, shared: list[Option]) -> Iterator[str]:
    yield "## " + context.command_path.removeprefix("lidarseg ")
    for paragraph in inspect.cleandoc(context.command.help or "").replace("\b\n", "").split("\n\n"):
        example = re.match(r"Examples?:\n", paragraph)
        yield f"```sh\n{inspect.cleandoc(paragraph[example.end() :])}\n```" if example else paragraph
    yield format_table([option for option in list_options(context) if option not in shared])
    yield "Also " + ", ".join(f"`{re.search('--[a-z]+', o[0])[0]}`" for o in list_options(context) if o in shared) + "."


if __name__ == "__main__":
    contexts = list(list_commands(click.Context(lidarseg, info_name="lidarseg")))
    counts = Counter(option for context in contexts for option in list_options(context))
    common = [option for option, count in counts.items() if count >= MIN_SHARED_COMMANDS]
    sections = (part for context in contexts for part in format_section(context, common))
    print(INTRODUCTION, "## Shared options", format_table(common), *sections, sep="\n\n")
