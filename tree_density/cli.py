"""The `tree-density` command. Heavy imports wait until a command runs, so that `--help` answers at once."""

import difflib
import io
import os
import sys
import tomllib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

import tree_density as td

from .files import check_target, replacing

_CHUNK_ROWS = 100_000
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_READING = ("separator", "skip_rows", "header", "encoding", "decimal", "date_format", "missing")
_TRAINING = ("max_steps", "max_seconds", "batch_size", "learning_rate", "progress")


class _Program(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        """Every error is one line on standard error, and so is every note."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # as every file is written, whatever the locale
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"note: {message}", err=True)
                options["standalone_mode"] = False
                return super().main(*arguments, **options)
        except click.exceptions.NoArgsIsHelpError as error:
            click.echo(error.format_message())
            sys.exit(2)
        except click.ClickException as error:
            message, status = error.format_message(), error.exit_code
        except click.Abort:
            message, status = "interrupted", 130
        except (ValueError, TypeError, OSError, LookupError, ImportError, MemoryError, RuntimeError) as error:
            message, status = str(error) or type(error).__name__, 1
        click.echo(f"error: {' '.join(message.split())}", err=True)
        sys.exit(status)


def _count_or_auto(value: Any) -> int | str:
    if value != "auto" and not str(value).isdigit():
        raise ValueError(f'{value!r} is neither a whole number nor "auto"')
    return value if value == "auto" else int(value)


def _configure(context: click.Context, _: Any, path: Path | None) -> None:
    """The file's keys are the options' names. A flag outranks the file."""
    if path is None:
        return
    context.meta["config"] = path
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from error
    for section in "training", "reading":
        settings |= settings.pop(section) if isinstance(settings.get(section), dict) else {}
    known = {
        option.name: option
        for option in context.command.params
        if isinstance(option, click.Option) and option.expose_value
    }
    context.default_map = {}
    for key, value in settings.items():
        if (name := key.replace("-", "_")) not in known:
            near = difflib.get_close_matches(name, [*map(str, known)], 1)
            raise ValueError(
                f'{path} has the unknown key "{key}"' + "".join(f'; did you mean "{match}"?' for match in near)
            )
        if isinstance(value, dict) or (isinstance(value, list) and not known[name].multiple):
            raise ValueError(f'in {path}, "{key}" must be a single value')
        # As text, each value is checked as its flag would be.
        context.default_map[name] = (
            [*map(str, value if isinstance(value, list) else [value])] if known[name].multiple else str(value)
        )


def _options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


_reading_options = _options(
    click.option("--separator", help="Of a CSV file. By default it is found from the first lines."),
    click.option("--skip-rows", type=click.IntRange(0), help="Lines above the header."),
    click.option("--header/--no-header", default=None, help="Whether the first line holds the names."),
    click.option("--encoding", help="Such as cp1252 or utf-16. The default is UTF-8."),
    click.option("--decimal", type=click.Choice([".", ","]), help="For numbers such as 1,234."),
    click.option("--date-format", help="Such as %d/%m/%Y, for dates such as 01/02/2024."),
    click.option(
        "--missing", multiple=True, metavar="TEXT", help="Marks a missing cell, in place of NA, ? and the like."
    ),
)
_output_options = _options(
    click.option("-o", "--output", type=Path, help="A CSV or Parquet file, in place of standard output."),
    click.option("--escape/--no-escape", default=True, help="Put ' before text that a spreadsheet would run."),
)
_given = click.option(
    "--given", multiple=True, metavar="CONDITION", help="Such as sex=female, region=N,S or 'age>=60'."
)
_device = click.option("--device", default="cpu", help="Such as cuda.")
_model, _data = click.argument("model", type=_FILE), click.argument("data", type=_FILE)


def _taken(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := options.pop(name)) not in (None, ())}


def _table(path: Path, device: str = "cpu") -> "td.TableModel":
    if not isinstance(model := td.load(path, device=device), td.TableModel):
        raise ValueError(f"{path} holds a model of tensors, with no column names; fit one with this command")
    return model


def _conditions(table: "td.TableModel", texts: tuple[str, ...], with_missing: bool = False) -> dict[Any, Any]:
    from .table.condition_text import parse_conditions

    return parse_conditions(texts, table.codec, with_missing)


def _write(frames: Any, output: Path | None, escape: bool) -> None:
    from .table.writing import write_table

    write_table(frames, output, escape)


def _apart(output: Path | None, *inputs: Path | None) -> None:
    if output is None or not check_target(output).exists():
        return
    if any(os.path.samefile(output, path) for path in inputs if path is not None):
        raise ValueError(f"the output {output} would replace an input; choose another name")


@click.group(cls=_Program)
@click.version_option(package_name="tree-density")
def main() -> None:
    """Fit a density to a CSV or Parquet table; then score, sample, impute and query it."""


@main.command()
@_data
@click.option("-o", "--output", type=Path, required=True, help="The model file to write.")
@click.option(
    "--config", type=_FILE, callback=_configure, is_eager=True, expose_value=False, help="A TOML file of these options."
)
@click.option("--max-parents", type=_count_or_auto, metavar="N|auto", help="The default is auto; 1 is a tree.")
@click.option("--components", type=_count_or_auto, metavar="N|auto", help="The size of a mixture.")
@click.option("--factor", type=click.Choice(["flow", "neural", "gaussian"]), help="For numbers; flow by default.")
@click.option("--discrete-factor", type=click.Choice(["auto", "table", "logistic"]), help="For categories.")
@click.option("--penalty", type=click.Choice(["auto", "aic", "bic", "none"]), help="What an edge must pay.")
@click.option("--smoothing", type=click.FloatRange(0), help="Pseudo-counts for each cell of a table.")
@click.option("--categorical", multiple=True, metavar="NAME", help="Treat this column as categories.")
@click.option("--numeric", multiple=True, metavar="NAME", help="Treat this column as numbers.")
@click.option("--ignore", multiple=True, metavar="NAME", help="Leave this column out.")
@click.option("--rule", "rules", multiple=True, metavar="TEXT", help='What every row obeys, such as "taken <= seats".')
@click.option("--find-rules/--no-find-rules", default=None, help="By default, orders and sums in the data are kept.")
@click.option("--min-count", type=click.IntRange(1), help="Pool the text levels seen fewer times than this.")
@click.option("--weights", metavar="NAME", help="The column of row weights.")
@click.option("--validation", type=_FILE, help="Rows for early stopping and for auto.")
@click.option("--max-steps", type=click.IntRange(0), help="Of gradient training.")
@click.option("--max-seconds", type=click.FloatRange(0), help="Stop training and searching after this long.")
@click.option("--batch-size", type=click.IntRange(1))
@click.option("--learning-rate", type=float)
@click.option("--progress/--no-progress", default=None, help="By default, a terminal shows one after two seconds.")
@click.option("--stream/--no-stream", default=None, help="Read the file in parts. By default, if it is large.")
@click.option("--seed", type=click.IntRange(0))
@_device
@_reading_options
def fit(data: Path, output: Path, **options: Any) -> None:
    """Fit a model to DATA."""
    _apart(output, data, options["validation"], click.get_current_context().meta.get("config"))
    reading, training = td.Reading(**_taken(options, _READING)), td.Training(**_taken(options, _TRAINING))
    table = td.fit_table(data, reading=reading, training=training, **_taken(options, tuple(options)))
    table.save(output)
    click.echo(table, err=True)


@main.command()
@_model
@_data
@click.option("--cells", is_flag=True, help="Also give each cell's surprise, given the rest of its row.")
@_output_options
@_device
@_reading_options
def score(model: Path, data: Path, cells: bool, output: Path | None, escape: bool, device: str, **options: Any) -> None:
    """Give the log-density of each row of DATA."""
    _apart(output, model, data)
    import pyarrow as pa

    from .table.frames import Frame

    table, reading = _table(model, device), td.Reading(**_taken(options, _READING))

    def scored(part: Frame) -> pa.Table:
        scores = pa.array(table.score(part, reading=reading))
        if not cells:
            return pa.table({"log_density": scores})
        return (
            table.surprise(part, reading=reading).select(table.codec.name_in(part)).add_column(0, "log_density", scores)
        )

    _write(map(scored, Frame.parts(data, reading, every_row=True)), output, escape)


@main.command()
@_model
@click.option("-n", "--rows", type=click.IntRange(0), default=10, show_default=True)
@_given
@click.option("--with-missing", is_flag=True, help="Leave cells empty as the data does. --given NAME= asks for one.")
@click.option("--seed", type=click.IntRange(0), help="For the same rows every time.")
@_output_options
@_device
def sample(
    model: Path,
    rows: int,
    given: tuple[str, ...],
    with_missing: bool,
    seed: int | None,
    output: Path | None,
    escape: bool,
    device: str,
) -> None:
    """Draw new rows."""
    _apart(output, model)
    table = _table(model, device)
    table.backend, evidence = "pandas", _conditions(table, given, with_missing)
    first = int.from_bytes(os.urandom(4)) if seed is None else seed
    starts = enumerate(range(0, max(rows, 1), _CHUNK_ROWS))
    _write(
        (
            table.sample(
                min(_CHUNK_ROWS, rows - start), evidence, first + number * 1_000_003, with_missing=with_missing
            )
            for number, start in starts
        ),
        output,
        escape,
    )


@main.command()
@_model
@_data
@click.option("--draws", type=click.IntRange(1), help="Give this many random fillings, numbered in a column `draw`.")
@click.option("--seed", type=click.IntRange(0), default=0)
@_output_options
@_device
@_reading_options
def impute(
    model: Path,
    data: Path,
    draws: int | None,
    seed: int,
    output: Path | None,
    escape: bool,
    device: str,
    **options: Any,
) -> None:
    """Fill the missing cells of DATA, and leave every other cell as it is."""
    import pyarrow as pa

    from .table.frames import PART_ROWS, Frame
    from .table.reading import is_parquet, read_file
    from .table.writing import with_index

    reading, as_text = td.Reading(**_taken(options, _READING)), not (output and is_parquet(output))
    # The result may replace DATA only if it holds all that DATA did.
    _apart(output, model, data if reading.skip_rows or as_text == is_parquet(data) else None)
    table = _table(model, device)

    def filled() -> Iterator[pa.Table]:
        start = 0
        for number, part in enumerate(read_file(data, reading, PART_ROWS, every_row=True)):
            if draws is not None and "draw" in part.column_names:
                raise ValueError(f'{data} has a column "draw", which --draws would write; rename it')
            frame = Frame(with_index(part, start) if as_text else part, is_text=not is_parquet(data))
            found = table.impute(frame, draws=draws, seed=seed + number * 1_000_003, reading=reading, as_text=as_text)
            start += len(part)
            if draws is None:
                yield found
            else:
                yield from (rows.add_column(0, "draw", pa.repeat(n, len(part))) for n, rows in enumerate(found, 1))

    _write(filled(), output, escape)


@main.command()
@_model
@click.argument("column")
@_given
@_output_options
@_device
def query(model: Path, column: str, given: tuple[str, ...], output: Path | None, escape: bool, device: str) -> None:
    """Give the distribution of COLUMN."""
    _apart(output, model)
    import pandas as pd

    table = _table(model, device)
    answer = table.query(column, _conditions(table, given))
    if table.codec.place(column) in table.codec.discrete:
        result = pd.DataFrame({"level": list(answer), "probability": answer.values()})
        if summary := getattr(answer, "summary", None):
            click.echo(f"mean: {summary['mean']:.6g}", err=True)
    else:
        answer |= {f"{level:.0%}": value for level, value in answer.pop("quantiles").items()}
        result = pd.DataFrame({"statistic": list(answer), "value": answer.values()})
    _write([result], output, escape)


@main.command()
@_model
@click.argument("event", nargs=-1, required=True)
@_given
@_device
def probability(model: Path, event: tuple[str, ...], given: tuple[str, ...], device: str) -> None:
    """Give the probability that a row meets every condition in EVENT, such as 'age>=60' region=N,S."""
    table = _table(model, device)
    click.echo(f"{table.probability(_conditions(table, event), _conditions(table, given)):.6g}")


@main.command()
@_model
@click.option("--dot", is_flag=True, help="Give the structure in Graphviz's language.")
@click.option(
    "--plot", type=click.Choice(["structure", "information", "training", "samples"]), help="Which picture to draw."
)
@click.option("--data", type=_FILE, help="The rows to draw beside the samples.")
@click.option("-o", "--output", type=Path, help="A file: text, .dot, or a picture such as .png, .svg or .pdf.")
def show(model: Path, dot: bool, plot: str | None, data: Path | None, output: Path | None) -> None:
    """Describe a model: its columns' kinds and its edges."""
    _apart(output, model, data)
    suffix = output.suffix.lower() if output else ""
    if plot and output is None:
        raise ValueError("--plot needs a file to draw in, such as -o picture.png")
    table = _table(model)
    text = table.to_dot() if dot or suffix in (".dot", ".gv") else f"{table}\n"
    if output is None:
        click.echo(text, nl=False)
        return
    with replacing(output) as partial:
        if plot or suffix in (".png", ".svg", ".pdf", ".jpg"):
            table.plot(plot or "structure", data).savefig(partial, format=suffix[1:] or "png", dpi=150)
        else:
            partial.write_text(text, encoding="utf-8")
