"""The names of an AnnData's matrices. A *source* is "X", "raw" or "layers/<name>"."""

LAYER_PREFIX = "layers/"
X_LAYER = "/X"  # `layer=A.X`; no stored layer can have this name


def format_layer_source(layer: str) -> str:
    """Return the source that refers to `layer`."""
    return "X" if layer == X_LAYER else f"{LAYER_PREFIX}{layer}"


def parse_layer_name(source: str) -> str | None:
    """Return the layer that `source` refers to, or None for X and raw."""
    return source.removeprefix(LAYER_PREFIX) if source.startswith(LAYER_PREFIX) else None


def format_source(source: str) -> str:
    """Format `source` as a Python expression, such as `adata.layers['counts']`."""
    layer = parse_layer_name(source)
    return f"adata.{source}" if layer is None else f"adata.layers[{layer!r}]"
