"""copy a model with its vision models, for machines with no model hub"""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder")
    parser.add_argument("--out", required=True, metavar="URL", help="the new model folder")


def run(args: Namespace) -> None:
    import shutil

    from seesay.models.folder import read_config, reading, writing
    from seesay.vision.backbones import BACKBONES, Recipe
    from seesay.vision.bundle import bundle

    extractors = [spec["extractor"] for spec in read_config(args.model)["features"].values()]
    with reading(args.model) as source, writing(args.out) as folder:
        shutil.copytree(source, folder, dirs_exist_ok=True)
        for extractor in extractors:
            if extractor.pop("output", None) in BACKBONES:  # imported features have no model
                bundle(Recipe(**extractor), folder)
    print(args.out)
