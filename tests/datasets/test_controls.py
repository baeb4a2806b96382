"""Downloads, from a server on the loopback interface."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import numpy as np
import pytest
import simulate as sim

import sc_poisson as scp
from sc_poisson.datasets._controls import CONTROLS, RETRY_COUNT

SHAPE = (84, 81)  # of the Drop-seq control, in Table 1 of the paper


@pytest.fixture
def responses(tmp_path, monkeypatch):
    """A queue of the server's response bodies, in which None is an HTTP error. The cache is `tmp_path / "cache"`."""
    queue = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = queue.pop(0)
            self.send_response(503 if body is None else 200)
            self.end_headers()
            self.wfile.write(body or b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("sc_poisson.datasets._controls.URL_TEMPLATE", f"http://127.0.0.1:{server.server_port}/{{}}")
        monkeypatch.setattr("pooch.os_cache", lambda _: tmp_path / "cache")
        monkeypatch.setattr("pooch.core.time.sleep", lambda _: None)
        yield queue
        server.shutdown()


def serialize_controls(directory, droplet_count=SHAPE[0]):
    profile = np.full(SHAPE[1], 1 / SHAPE[1])
    adata = sim.simulate_controls(profile, [1000] * droplet_count, 0, 0, np.random.default_rng(0))
    adata.write_h5ad(directory / "controls.h5ad")
    return (directory / "controls.h5ad").read_bytes()


@pytest.mark.parametrize(
    "make_invalid_body",
    [
        lambda _: None,
        lambda _: b"<html>Try later</html>",
        lambda directory: serialize_controls(directory)[:-500],
        lambda directory: serialize_controls(directory, droplet_count=83),
    ],
    ids=["http_error", "html", "truncated", "other_shape"],
)
def test_invalid_downloads_are_retried_and_never_cached(responses, tmp_path, make_invalid_body, capsys):
    invalid_body = make_invalid_body(tmp_path)
    responses += [invalid_body] * (RETRY_COUNT + 1)
    with pytest.raises(OSError, match=r"127\.0\.0\.1"):
        scp.datasets.ercc_controls("dropseq")
    assert not responses
    assert not list((tmp_path / "cache").iterdir())
    responses += [invalid_body, serialize_controls(tmp_path)]
    assert scp.datasets.ercc_controls("dropseq").shape == SHAPE
    assert not responses
    assert scp.datasets.ercc_controls("dropseq").shape == SHAPE
    assert "%|" not in capsys.readouterr().err


@pytest.mark.parametrize("name", CONTROLS)
def test_expected_shapes_match_the_real_controls(name, data_directory):
    adata = scp.datasets.ercc_controls(name, path=data_directory / "data" / f"ercc_{name}.h5ad")
    assert adata.shape == CONTROLS[name].shape
