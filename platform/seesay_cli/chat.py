"""What `seesay ask` does: one conversation in the terminal."""

from argparse import Namespace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

import seesay
from seesay.assistant import Assistant
from seesay.dialog import Prompt, Turn
from seesay.errors import SeesayError, note
from seesay.inference.sampler import Decoding
from seesay.storage import written_whole
from seesay.tasks.comet.album import describe_call
from seesay.vision import Extractor, read_image
from seesay.vision.imported import open_feature_file
from seesay.vision.processor import VisualInput
from seesay_cli.options import decoding_options

FIGURE_MARK = "seesay ask --explain"  # in a figure's tags, so that only a figure is replaced


def _holds_a_figure_at_most(path: Path) -> bool:
    data = path.read_bytes() if path.exists() else b""
    return not data or any(FIGURE_MARK.encode(code) in data for code in ("ascii", "utf-16-be"))


def report_unknown_words(assistant: Assistant, *texts: str) -> None:
    if words := assistant.unknown_words(*texts):
        note(f"the model does not know the words {', '.join(words)}")


class Chat:
    def __init__(self, args: Namespace) -> None:
        self.args, self.history = args, [Turn(*turn) for turn in args.turn]
        if args.explain and args.explain.resolve() == Path(args.image).resolve():
            raise SeesayError(f"--explain would overwrite the picture {args.image}")
        if args.explain and not _holds_a_figure_at_most(args.explain):
            raise SeesayError(f"{args.explain} holds something else: name a new file")
        self.decoding = Decoding(**decoding_options(args))
        if args.options and self.decoding != Decoding():
            raise SeesayError("--options are ranked, not written: leave out the writing options")
        self.visual = self._read_visual()
        self.pictures = self.visual.pictures
        if self.pictures == (args.image,):
            read_image(args.image, for_side=1)  # a bad file need not wait for the model
        self.assistant = seesay.load(args.model, precision=args.precision, tiles=args.tiles)
        if not self.assistant.model.generates and not args.options:
            raise SeesayError("this model ranks answers and writes none: give --options")
        self.boxes = self.assistant.processor.boxes(self.visual) if args.explain else {}
        if args.features or self.assistant.processor.imported:
            self.visual = VisualInput((), self._import_features(), self.visual.album)
        self.assistant.processor.features(self.visual)  # refuses before a question is typed

    def ask(self, question: str) -> None:
        assistant, options, caption = self.assistant, self.args.options or (), self.args.caption
        prompt = assistant.prompt(self.visual, question, self.history, caption, self.args.system)
        (done,) = assistant.complete([prompt], options, self.decoding)
        if done.dropped_turns:
            note(f"no room for the oldest turns: {done.dropped_turns} left out")
        if done.cut_short:
            note(f"the answer was cut at {done.tokens} tokens")
        report_unknown_words(assistant, question, caption, *options)
        turn, pairs = done.turn, zip(done.scores, options, strict=True)
        ranked = sorted(pairs, key=lambda pair: -pair[0])
        lines = [f"{score:8.3f}  {option}" for score, option in ranked] or [turn.answer or ""]
        print(*describe_call(turn, self.visual.album), *lines, sep="\n", flush=True)
        self.history.append(turn)
        if self.args.explain:
            self._draw(prompt, turn)

    def _draw(self, prompt: Prompt, turn: Turn) -> None:
        figure = self.assistant.draw(prompt, turn, self.pictures, self.boxes)
        tags = Image.Exif()
        tags[ExifTags.Base.Software] = FIGURE_MARK
        kind = Image.registered_extensions()[self.args.explain.suffix.lower()]
        with written_whole(self.args.explain) as part:
            figure.save(part, kind, quality=95, exif=tags, creator=FIGURE_MARK, title=None)

    def _read_visual(self) -> VisualInput:
        args = self.args
        if Path(args.image).suffix.lower() == ".json":
            return seesay.load_album(args.image, args.images, graph_id=args.graph_id)
        if args.images or args.graph_id:
            raise SeesayError(f"--images and --graph-id go with an album, not with {args.image}")
        if args.image == "-" or (args.features and not Path(args.image).exists()):
            return VisualInput()
        return VisualInput((args.image,))

    def _import_features(self) -> dict[str, np.ndarray]:
        """Those of the files, and from the picture any others that the model reads."""
        specs, imported = self.assistant.model.features, self.assistant.processor.imported
        files = dict(self.args.features)
        if set(files) != set(imported):
            wanted = " ".join(f"--features {name}=FILE" for name in imported)
            raise SeesayError(
                f"this model was trained on imported features: give {wanted}"
                if imported
                else "this model was trained on no imported features: leave out --features"
            )
        features = {}
        for name, path in files.items():
            file = open_feature_file(Path(path))
            if album := self.visual.album:  # a row for each memory, as in its shards
                rows = [file.rows(memory.image or "") for memory in album.memories]
                features[name] = np.stack([each.mean(0, np.float32) for each in rows])
                continue
            features[name] = file.rows(self.args.image)
            if self.args.explain and (boxes := file.boxes(self.args.image)) is not None:
                self.boxes[name] = boxes
        if others := {name: spec for name, spec in specs.items() if name not in files}:
            extractor = Extractor(others, self.assistant.model.device)
            features |= extractor([self.args.image])[0]
            self.boxes |= extractor.boxes(self.args.image)
        return features
