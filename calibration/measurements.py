"""The results of a calibration routine, for the terminal, the HTML report and `doctor`.

The field names are keys of the JSON files in a calibration's `.versions` directory.
"""

import numpy as np
from pydantic import BaseModel

MAX_POINT_COUNT = 800


class Metric(BaseModel):
    """One measured value."""

    label: str
    value: float
    unit: str = ""
    decimals: int = 1

    @property
    def text(self) -> str:
        return f"{self.value:.{self.decimals}f}{'' if self.unit == '%' else ' '}{self.unit}".strip()


class Series(BaseModel):
    name: str
    x: list[float]
    y: list[float]
    # True for a line plot, and False for a scatter plot.
    joined: bool = True


class Plot(BaseModel):
    title: str
    x_label: str
    y_label: str
    series: list[Series]


class Measurement(BaseModel):
    """All results of one routine. `made` is its ISO 8601 timestamp, once it is stored."""

    figures: dict[str, Metric]
    plots: list[Plot] = []
    notes: list[str] = []
    made: str = ""


def create_metric(label: str, value: float | np.floating, unit: str = "", decimals: int = 1) -> Metric:
    return Metric(label=label, value=float(value), unit=unit, decimals=decimals)


def create_series(name: str, x: np.ndarray, y: np.ndarray, joined: bool = True) -> Series:
    """Long (n,) arrays are decimated to each bin's minimum and maximum, which keeps single outliers."""
    if len(y) > MAX_POINT_COUNT:
        bins = np.array_split(np.arange(len(y)), MAX_POINT_COUNT // 2)
        extrema = np.unique([indices[[y[indices].argmin(), y[indices].argmax()]] for indices in bins])
        x, y = x[extrema], y[extrema]
    x_values, y_values = (np.asarray(axis, float).round(4).tolist() for axis in (x, y))
    return Series(name=name, x=x_values, y=y_values, joined=joined)


def get_channel_names(channel_count: int) -> tuple[str, ...]:
    return ("red", "green", "blue") if channel_count == 3 else ("grey",)


def plot_profile(title: str, unit: str, profile: np.ndarray) -> Plot:
    """Plot each channel of a (columns, channels) `profile` against the column index."""
    columns = np.arange(len(profile))
    names = get_channel_names(profile.shape[1])
    curves = [create_series(name, columns, values) for name, values in zip(names, profile.T, strict=True)]
    return Plot(title=title, x_label="column", y_label=unit, series=curves)
