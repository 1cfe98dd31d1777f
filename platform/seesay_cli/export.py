"""write a fine-tuned vision-language model as a folder for transformers, vLLM or PEFT"""

from argparse import ArgumentParser, Namespace

from seesay.files import user_path


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model folder")
    add("--out", type=user_path, required=True, metavar="DIR", help="a new or empty folder")
    add("--adapter", action="store_true", help="only the LoRA adapter, for PEFT")


def run(args: Namespace) -> None:
    from pathlib import Path
    from tempfile import TemporaryDirectory

    from seesay.errors import SeesayError
    from seesay.models.folder import model_name, opened_model
    from seesay.models.vlm import Vlm
    from seesay.models.vlm.export import export

    if (out := args.out.resolve()).exists() and (out.is_file() or any(out.iterdir())):
        raise SeesayError(f"{args.out} is not empty: choose another folder")
    with opened_model(args.model, "cpu") as (model, _):
        if not isinstance(model, Vlm):
            kind = model_name(model.config)
            raise SeesayError(f"{args.model} holds {kind}, and transformers can run only a vlm")
        out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
            export(model, new := Path(scratch, "new"), args.adapter)
            mode = (new / "tokenizer_config.json").stat().st_mode
            for weights in new.glob("*.safetensors"):  # which only their owner could read
                weights.chmod(mode)
            new.rename(out)
    print(args.out)
