"""Embedding figures in the report."""

import base64
import io

from matplotlib.figure import Figure


def to_data_url(figure: Figure, dpi: float) -> str:
    """Close `figure`, and return it as the data URL of a PNG image."""
    from matplotlib import pyplot

    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    pyplot.close(figure)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
