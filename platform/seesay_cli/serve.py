"""answer questions about pictures over HTTP"""

import signal
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from seesay.files import user_path
from seesay_cli.options import add_model_options

# Those of `seesay_serving.app.Settings`, which holds their defaults.
SETTINGS = {
    "replicas": (int, "copies of the model; they share the GPUs or cores (default: 1)"),
    "max_replicas": (int, "add replicas under load, up to this many"),
    "precision": (str, "auto, fp32, bf16 or int8 (default: auto)"),
    "slots": (int, "answers that a replica writes at once"),
    "max_requests": (int, "requests that a replica holds before it answers 503"),
    "cache_mib": (int, "room in each replica for recent pictures and dialogs"),
    "name": (str, "what /v1/models calls the model"),
}


def add_arguments(parser: ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="any but a loopback address needs SEESAY_API_KEY (default: %(default)s)",
    )
    parser.add_argument(
        "--port", type=int, default=8000, help="0 is any free one (default: %(default)s)"
    )
    for name, (kind, meaning) in SETTINGS.items():
        metavar = "N" if kind is int else None
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=meaning)
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="DIR",
        help="for the logs and prometheus.yml (default: a folder that goes with the server)",
    )


def run(args: Namespace) -> None:
    from seesay_serving.server import serving

    given = {name: value for name in SETTINGS if (value := getattr(args, name)) is not None}
    with (
        serving(
            args.model, args.host, args.port, out=args.out, tiles=args.tiles, **given
        ) as server,
        suppress(KeyboardInterrupt),
    ):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(f"Serving {args.model} at {server.url} (the API is in /docs; Ctrl-C stops it)")
        print(f"Logs: {server.logs}")
        print(f"Metrics: prometheus --config.file={server.prometheus_config}", flush=True)
        while True:
            signal.pause()
