"""What `seesay ask` does: one conversation in the terminal."""

import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

import seesay
from seesay.assistant import Assistant
from seesay.assistant.subject import Subject
from seesay.dialog import Prompt, Turn
from seesay.errors import SeesayError
from seesay.files import written_whole
from seesay.inference.generation import Decoding, generate
from seesay.models.crossmod.calls import slot_texts
from seesay.models.crossmod.graphs import attributes
from seesay.vision import Extractor, read_image
from seesay.vision.imported import open_feature_file

FIGURE_MARK = "seesay ask --explain"  # in a figure's tags, so that only a figure is replaced


def _holds_a_figure_at_most(path: Path) -> bool:
    data = path.read_bytes() if path.exists() else b""
    return not data or any(FIGURE_MARK.encode(code) in data for code in ("ascii", "utf-16-be"))


def report_unknown_words(assistant: Assistant, *texts: str) -> None:
    if words := assistant.unknown_words(*texts):
        print(f"seesay: the model does not know the words {', '.join(words)}", file=sys.stderr)


class Chat:
    def __init__(self, args: Namespace) -> None:
        self.args, self.history = args, [Turn(*turn) for turn in args.turn]
        if args.explain and args.explain.resolve() == Path(args.image).resolve():
            raise SeesayError(f"--explain would overwrite the picture {args.image}")
        if args.explain and not _holds_a_figure_at_most(args.explain):
            raise SeesayError(f"{args.explain} holds something else: name a new file")
        self.decoding = Decoding(
            args.max_tokens, args.beams, args.temperature, args.top_p, args.seed
        )
        if args.options and self.decoding != Decoding():
            raise SeesayError("--options are ranked, not written: leave out the writing options")
        self.subject = self._read_subject()
        self.picture, self.photos = self.subject.picture, self.subject.photos
        if self.picture:
            read_image(self.picture, for_side=1)  # a bad file need not wait for the model
        self.assistant = seesay.load(args.model, precision=args.precision)
        if not self.assistant.model.writes and not args.options:
            raise SeesayError("this model ranks answers and writes none: give --options")
        self.boxes = self.assistant.sight.boxes(self.subject) if args.explain else {}
        if args.features or self.assistant.sight.imported:
            self.subject = Subject((), self._import_features(), self.subject.album)
        self.assistant.sight.features(self.subject)  # refuses before a question is typed

    def ask(self, question: str) -> None:
        assistant, options, caption = self.assistant, self.args.options, self.args.caption
        prompt = assistant.prompt(self.subject, question, self.history, caption)
        if dropped := assistant.model.dropped_turns(prompt):
            print(f"seesay: no room for the oldest turns: {dropped} left out", file=sys.stderr)
        report_unknown_words(assistant, question, caption, *options or ())
        turn = prompt.turn
        if assistant.model.protocol or not options:  # options are replies: a call comes first
            turn = generate(assistant.model, [prompt], decoding=self.decoding)[0]
        self._print_call(turn)
        if options:
            scores = assistant.rank(self.subject, question, options, self.history, caption)
            ranked = sorted(zip(scores, options, strict=True), key=lambda pair: -pair[0])
            print(*(f"{score:8.3f}  {option}" for score, option in ranked), sep="\n", flush=True)
            turn = replace(turn, answer=ranked[0][1])
        else:
            print(turn.answer or "", flush=True)
        self.history.append(turn)
        if self.args.explain:
            self._draw(prompt, turn)

    def _draw(self, prompt: Prompt, turn: Turn) -> None:
        from seesay.pictures import draw_explanation  # matplotlib is slow to import

        explanation = self.assistant.model.explain(prompt)
        answered = prompt.following(turn.call, turn.result)
        figure = draw_explanation(
            explanation, answered, turn.answer or "", self.picture, self.boxes, self.photos
        )
        tags = Image.Exif()
        tags[ExifTags.Base.Software] = FIGURE_MARK
        kind = Image.registered_extensions()[self.args.explain.suffix.lower()]
        with written_whole(self.args.explain) as part:
            figure.save(part, kind, quality=95, exif=tags, creator=FIGURE_MARK, title=None)

    def _read_subject(self) -> Subject:
        args = self.args
        if Path(args.image).suffix.lower() == ".json":
            return seesay.load_album(args.image, args.images, graph_id=args.graph_id)
        if args.images or args.graph_id:
            raise SeesayError(f"--images and --graph-id go with an album, not with {args.image}")
        if args.image == "-" or (args.features and not Path(args.image).exists()):
            return Subject()
        return Subject((args.image,))

    def _import_features(self) -> dict[str, np.ndarray]:
        """Those of the files, and from the picture any others that the model reads."""
        specs, imported = self.assistant.model.features, self.assistant.sight.imported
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
            if album := self.subject.album:  # a row for each memory, as in its shards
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

    def _print_call(self, turn: Turn) -> None:
        if call := turn.call:
            parts = [f"{name}={', '.join(slot_texts(v))}" for name, v in call.slots.items()]
            parts += [f"{name}?" for name in call.request_slots]
            parts += [f"#{memory}" for memory in call.memories]
            print(f"call   {call.type} {'; '.join(parts)}".rstrip())
        if turn.result and self.subject.album:
            by_id = {memory.id: memory for memory in self.subject.album.memories}
            for memory in turn.result.memories:
                print(f"found  #{memory} {'; '.join(attributes(by_id[memory]))}")
            if not turn.result.memories:
                print("found  nothing")
