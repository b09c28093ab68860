"""The page's figures. Plotly reads tags in any text, so all that comes from a run is escaped."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import cycle
from typing import Any

from plotly import colors, graph_objects

from gaudi_report import metrics
from gaudi_report.mistakes import Matrix

History = Sequence[Mapping[str, float]]

_TRAINING = {"loss": "Training loss", "learning_rate": "Learning rate", "step_time": "Seconds per step"}
_MOST_MARKERS = 60
_MOST_WRITTEN_CLASSES = 20
_LAYOUT = {"template": "plotly_white", "margin": {"l": 60, "r": 15, "t": 32, "b": 45}}

COLOURS: Sequence[str] = colors.qualitative.D3


def curves(histories: Mapping[str, History], finals: Mapping[str, Mapping[str, float]]) -> Iterator[tuple[str, Any]]:
    """A title and a figure for each logged quantity, with a line for each run. `finals` are the runs' results."""
    ended = {name: [*history, *_final_entry(history, finals[name])] for name, history in histories.items()}
    logged = {key for history in ended.values() for entry in history for key in entry}
    scores = {key: key for key in metrics.scores(logged) if key.startswith("eval_")}
    for key, title in (scores | _TRAINING).items():
        figure = graph_objects.Figure(layout=_LAYOUT | {"height": 290, "xaxis_title": "step", "showlegend": False})
        figure.update_yaxes(exponentformat="e", rangemode="tozero" if key in _TRAINING else "normal")
        for (name, history), colour in zip(ended.items(), cycle(COLOURS)):
            if points := {entry["step"]: entry[key] for entry in history if key in entry}:
                mode = "lines+markers" if len(points) <= _MOST_MARKERS else "lines"
                figure.add_scatter(x=[*points], y=[*points.values()], name=_plain(name), mode=mode, line_color=colour)
        if figure.data:
            yield title, figure


def _final_entry(history: History, results: Mapping[str, float]) -> History:
    """The last evaluation is in the results alone. It may be of an earlier, better model, so a logged one stays."""
    if not history or any("eval_loss" in entry and entry["step"] == history[-1]["step"] for entry in history):
        return []
    return [{key: value for key, value in results.items() if key.startswith("eval_")} | {"step": history[-1]["step"]}]


def confusion(matrix: Matrix) -> tuple[str, Any]:
    """A title and a figure."""
    names = list(map(_plain, matrix.labels))
    heatmap = graph_objects.Heatmap(
        z=matrix.counts,
        x=names,
        y=names,
        colorscale="Blues",
        showscale=len(names) > _MOST_WRITTEN_CLASSES,
        texttemplate="%{z}" if len(names) <= _MOST_WRITTEN_CLASSES else None,
        hovertemplate="label %{y}<br>prediction %{x}<br>%{z} rows<extra></extra>",
    )
    figure = graph_objects.Figure(heatmap, _LAYOUT | {"height": min(900, 240 + 24 * len(names))})
    figure.update_xaxes(title="prediction", type="category", automargin=True)
    figure.update_yaxes(title="label", type="category", automargin=True, autorange="reversed")
    return "Confusion matrix", figure


def _plain(text: str) -> str:
    return escape(text, quote=False)
