"""Answer questions about pictures over HTTP."""

import argparse
import signal
from contextlib import suppress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder: a path or fsspec URL")
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="any but a loopback address needs SEESAY_API_KEY (default: %(default)s)",
    )
    parser.add_argument(
        "--port", type=int, default=8000, help="0 is any free one (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    from seesay_serving.server import serving

    with serving(args.model, args.host, args.port) as server, suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(f"Serving {args.model} at {server.url} (see {server.url}/docs; Ctrl-C stops it)")
        print(f"Prometheus metrics: {' '.join(server.metrics_urls)}", flush=True)
        while True:
            signal.pause()
