"""copy a model with the pretrained models that it needs, for machines with no model hub"""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder")
    parser.add_argument("--out", required=True, metavar="URL", help="the new model folder")


def run(args: Namespace) -> None:
    import shutil

    from seesay.errors import SeesayError
    from seesay.hub import BASE_FILE, Pinned
    from seesay.models.files import MOMENTS_FILE, WEIGHTS_FILE, ModelFiles
    from seesay.models.folder import check_intact, read_config
    from seesay.vision.backbones import BACKBONES

    extractors = [spec["extractor"] for spec in read_config(args.model)["features"].values()]
    model, out = ModelFiles(args.model), ModelFiles(args.out)
    in_place = model.absolute_url == out.absolute_url
    if out.is_ours() and not in_place:  # only an earlier bundle of this model may go
        same = out.is_complete() and out.checksum(WEIGHTS_FILE) == model.checksum(WEIGHTS_FILE)
        if not same or MOMENTS_FILE in out.files():
            raise SeesayError(f"{args.out} holds another model: choose another folder")
    with model.reading() as source, out.writing() as folder:
        check_intact(args.model, source)
        for name in model.own_names():
            if name != MOMENTS_FILE or in_place:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / name, folder / name)
        for extractor in extractors:
            if extractor.get("output") in BACKBONES:  # imported features have no model
                Pinned(name=extractor["name"], revision=extractor["revision"]).bundle(folder)
        if (folder / BASE_FILE).exists():
            Pinned.load(folder).bundle(folder)
    print(args.out)
