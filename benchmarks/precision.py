"""How often a reduced precision changes an answer of the real Flan-T5, and what it saves."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial

from benchmarks import ctranslate
from benchmarks.harness import Options, Result, in_turns
from benchmarks.text import dialogs_and_tokenizer
from seesay.dialog import Dialog, Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference.generation import Decoding, generate
from seesay.inference.precision import for_inference
from seesay.models.crossmod import CrossModConfig, FlanT5
from seesay.models.interface import DialogModel
from seesay.models.t5 import pretrained
from seesay.models.t5.vocabulary import Vocabulary

COUNT, BATCH, MAX_TOKENS = 160, 16, 20

Writer = Callable[[Sequence[Prompt]], list[str]]


def run(options: Options) -> Iterator[Result]:
    if options.dialogs is None:
        raise SeesayError("precision needs real text: pass --dialogs with a VisDial file")
    dialogs, _ = dialogs_and_tokenizer(options, 4 if options.tiny else COUNT)
    prompts = [_in_plain_words(dialog, n % 10) for n, dialog in enumerate(dialogs)]
    source, tokenizer = pretrained.download(f"google/flan-t5-{'small' if options.tiny else 'base'}")
    config = CrossModConfig(reads="question")
    model = FlanT5(config, pretrained.convert(source), Vocabulary.adapt(tokenizer))

    on_cpu = options.device.type == "cpu"
    writers: dict[str, Writer] = {
        name: partial(_ours, for_inference(deepcopy(model).to(options.device), name))
        for name in ("fp32", "bf16", "int8")[: 3 if on_cpu else 2]
    }
    if on_cpu and ctranslate.installed():
        writers["int8 in ctranslate2"] = partial(_theirs, ctranslate.CTranslate(source), model)

    answers: dict[str, dict[str, str]] = {name: {} for name in writers}

    def write(name: str, batch: Sequence[Prompt]) -> None:
        answers[name].update(zip((p.dialog.id for p in batch), writers[name](batch), strict=True))

    batches = [prompts[start : start + BATCH] for start in range(0, len(prompts), BATCH)]
    works = [partial(write, name) for name in writers]
    exact_s, *times = (t / len(prompts) for t in in_turns(works, prompts[:1], batches, options))
    exact = answers.pop("fp32")
    for (name, found), seconds in zip(answers.items(), times, strict=True):
        changed = sum(found[key] != answer for key, answer in exact.items())
        details = {"changed": changed, "of": len(exact), "distinct": len(set(exact.values()))}
        yield Result(f"precision, {name}", "fp32", seconds, exact_s, details)


def _in_plain_words(dialog: Dialog, round: int) -> Prompt:
    """Flan-T5 has not been taught the special tokens that part a dialog's turns."""
    past = [f"Q: {turn.question} A: {turn.answer}." for turn in dialog.turns[:round]]
    text = " ".join([f"A photo: {dialog.caption}.", *past, f"Q: {dialog.turns[round].question} A:"])
    return Prompt(Dialog(dialog.id, (Turn(text),)), 0)


def _ours(model: DialogModel, prompts: Sequence[Prompt]) -> list[str]:
    return [turn.answer or "" for turn in generate(model, prompts, BATCH, Decoding(MAX_TOKENS))]


def _theirs(peer: ctranslate.CTranslate, model: FlanT5, prompts: Sequence[Prompt]) -> list[str]:
    texts = [tokens.for_t5() for tokens in model.tokenize(prompts)]
    return list(map(model.vocabulary.decode, peer.generate(texts, [MAX_TOKENS] * len(texts))))
