"""Train a model as a job file says. The same command again resumes."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB.yaml")
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key=value",
        help="replaces a setting, as in steps=100 or optimizer.learning_rate=1e-4",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="only print the resolved job, its parameter count and the memory that a GPU needs",
    )


def run(args: argparse.Namespace) -> None:
    from seesay.training.job import read_job

    job = read_job(args.job, args.overrides)  # a faulty file need not wait for Ray's import
    if args.dry_run:
        from seesay.training.dry_run import describe

        for text in describe(job):
            print(text, flush=True)
    else:
        from seesay.training.driver import train

        print(f"The model is in {train(job)}")
