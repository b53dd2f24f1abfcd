"""Markdown tables and plots."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


def spread(values: Sequence[float | None], digits: int = 2) -> str:
    """Mean and standard deviation over seeds."""
    finite = [value for value in values if value is not None]
    if len(finite) < len(values):
        return "diverged" if len(values) == 1 else f"{len(values) - len(finite)} diverged"
    deviation = f" ± {stdev(finite):.{digits}f}" if len(finite) > 1 else ""
    return f"{fmean(finite):.{digits}f}{deviation}"


def percent(shares: Sequence[float | None]) -> str:
    known = [share for share in shares if share is not None]
    return f"{fmean(known):.1%}" if known else ""


def panels(count: int, width: float = 4.2) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width * count, 4.2), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def save(figure: Figure, path: Path) -> None:
    """Write `figure` with one legend, as a palette PNG small enough to keep in the repository."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = round(figure.get_figwidth() / 1.8) if max(map(len, labels)) < 24 else 1
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    with Image.open(path) as image:
        image.convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(path, optimize=True)
    print(f"\nWrote {path}")
