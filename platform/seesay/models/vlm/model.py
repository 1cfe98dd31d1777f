"""A pretrained model's language half. Its frozen vision tower makes the features that it reads."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from seesay import families
from seesay.dialog import Dialog, FeatureSpec, Prompt, Turn
from seesay.errors import SeesayError
from seesay.families import TOWER
from seesay.hub import Pinned, loading
from seesay.models.interface import (
    MAX_TEXT_TOKENS,
    AttentionMap,
    Batch,
    CausalModel,
    Corpus,
    Explanation,
    ModelConfig,
    Tokens,
    refuse_if_long,
    shares,
)
from seesay.models.lora import Lora, is_adapter
from seesay.models.packing import distinct
from seesay.models.scoring import runs_of_prompts, sum_log_probabilities
from seesay.models.vlm.attention import Attending, OnLayer, after, register
from seesay.models.vlm.cache import SlotCache
from seesay.models.vlm.prompt import ChatPrompt, ChatTemplate, Picture
from seesay.models.vlm.tree import Targets, Tree, pack_tree
from seesay_kernels.reference import attention_weights


@dataclass(frozen=True, kw_only=True)
class VlmConfig(ModelConfig):
    base: str = families.DEFAULT_BASE  # NAME or NAME@REVISION on the model hub, or a folder
    tiles: int = 1
    lora: Lora | None = field(default_factory=Lora)  # None trains all of the language model
    dropout: float = 0.0  # of the adapters' inputs

    @property
    def features_to_prepare(self) -> list[str]:
        return [f"{TOWER}={self.base},tiles={self.tiles}"]

    def __post_init__(self) -> None:
        families.check_tiles(self.tiles)
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be from 0 to below 1, not {self.dropout}")


class Vlm(CausalModel):
    Config = VlmConfig
    config: VlmConfig
    reads_chats = True

    def __init__(self, config: VlmConfig, base: Pinned, model_folder: Path | None = None) -> None:
        super().__init__()
        self.config, self.base = config, base
        with loading(base.name):
            self.source = source = base.located(model_folder)
            processor, tiling = families.load_processor(source, config.tiles)
            attentions = {"text_config": register()}
            whole = families.load_whole(source, dtype=torch.float32, attn_implementation=attentions)
            self.language = getattr(whole.model, families.family_of(source).language)
            self.head, text = whole.lm_head, whole.config.text_config
            context = text.max_position_embeddings
            self.default_max_tokens = min(MAX_TEXT_TOKENS, context // 2)
            self.template = ChatTemplate(processor, tiling, context - self.default_max_tokens)
            record = families.tower_record(source, config.tiles) | {"name": base.name}
        side = math.isqrt(self.template.picture_rows)
        spec = FeatureSpec(text.hidden_size, (side, side) if config.tiles == 1 else None, record)
        self.features = {TOWER: spec} if config.reads == "all" else {}
        self.end_token = self.template.end
        if config.lora:
            self.head.requires_grad_(False)
            config.lora.add_to(self.language, config.dropout)
            self.borrowed = frozenset(name for name in self.state_dict() if not is_adapter(name))

    @classmethod
    def create(cls, config: VlmConfig, corpus: Corpus) -> "Vlm":
        if config.reads == "all" and TOWER not in corpus.features:
            raise SeesayError(
                f"the model reads its own vision tower's features, which the data lacks: prepare "
                f"it with --features {config.features_to_prepare[0]}, or set model.reads=text"
            )
        made_by = corpus.features[TOWER].extractor if TOWER in corpus.features else {}
        if made_by.get("name") == config.base and not Path(config.base).is_dir():
            return cls(config, Pinned(name=config.base, revision=made_by["revision"]))
        with loading(config.base):
            return cls(config, Pinned.of(config.base))

    @classmethod
    def restore(cls, config: VlmConfig, features: Mapping[str, FeatureSpec], folder: Path) -> "Vlm":
        return cls(config, Pinned.load(folder), folder)

    def save_assets(self, folder: Path) -> None:
        self.base.save(folder)

    def collate(
        self, prompts: Sequence[Prompt], options: Sequence[Sequence[str]] | None = None
    ) -> Batch[Tree, Targets]:
        """A dialog is one causal sequence, and the questions about a picture branch off it."""
        tokenized, sequences, candidates = self.tokenize(prompts), [], []
        texts = options or [[prompt.turn.answer or ""] for prompt in prompts]
        for prompt, own in zip(tokenized, texts, strict=True):
            for tokens in self.tokenize_texts(own):
                sequences.append(prompt.tokens + tokens)
                candidates.append([*tokens, self.end_token])
        tree, paths = pack_tree(sequences, chain(*(prompt.pictures for prompt in tokenized)))
        targets = Targets.of(paths, candidates)
        return Batch(tree, targets, targets.table.shape[1], len(tree.tokens))

    def forward(self, batch: Batch[Tree, Targets]) -> Tensor:
        return self._log_likelihoods(batch.inputs, batch.candidates, None)

    def checkpointed_layers(self) -> Iterable[nn.Module]:
        return self.language.layers

    def tokenize(self, prompts: Sequence[Prompt]) -> list[ChatPrompt]:
        dialogs, indices = distinct(
            (p.dialog for p in prompts), lambda d: id(d.features.get(TOWER))
        )
        pictures = list(map(self._pictures, dialogs))
        if self.config.reads == "question":
            prompts = [Prompt(replace(p.dialog, caption="", turns=(p.turn,)), 0) for p in prompts]
        return [self.template.prompt(p, pictures[n]) for p, n in zip(prompts, indices, strict=True)]

    def tokenize_texts(self, texts: Sequence[str]) -> list[list[int]]:
        found = self.template.answers(texts)
        for text, tokens in zip(texts, found, strict=True):
            refuse_if_long(text, len(tokens))
        return found

    def detokenize(self, prompt: Prompt, tokens: Tokens) -> Turn:
        asked = prompt.turn
        return Turn(asked.question, self.template.decode(tokens), new_images=asked.new_images)

    def prefill(
        self, prompts: Sequence[ChatPrompt], most_tokens: int | None = None
    ) -> list[ChatPrompt]:
        firsts, roots = distinct(prompts, lambda prompt: tuple(prompt.tokens[: prompt.known]))
        lengths, layers = [prompt.known for prompt in firsts], []
        new = [prompt.tokens[prompt.known :][:most_tokens] for prompt in prompts]
        tree, paths = pack_tree(new, chain(*(p.pictures for p in prompts)), roots, lengths)
        past = _joined([prompt.states for prompt in firsts])
        hidden = self._read(tree, past, lambda q, k, v, _: layers.append(torch.cat([k, v])))
        lasts = hidden[torch.stack([path[-1] for path in paths])]
        if lasts.sum().isnan():  # in a cache, that would spoil other answers too
            raise SeesayError("the prompt gave NaN: check its features and the model's weights")
        states, starts = torch.stack(layers), [0, *accumulate(lengths)]

        def own_states(root: int, path: Tensor) -> Tensor:
            rows = torch.cat([torch.arange(starts[root], starts[root + 1]), starts[-1] + path])
            return states.index_select(-2, rows.to(self.device))

        every = map(own_states, roots, paths) if len(prompts) > 1 else [states]
        read = zip(prompts, every, lasts, strict=True)
        return [replace(prompt, states=own, hidden=last) for prompt, own, last in read]

    def score(
        self, prefilled: Sequence[ChatPrompt], options: Sequence[Sequence[Tokens]]
    ) -> Sequence[Tensor]:
        """A prompt's last token is read again, as the root of its options' tree."""
        candidates = [[[*tokens, self.end_token] for tokens in own] for own in options]
        scores = []
        for run in runs_of_prompts(candidates, self.device):
            prompts, every = prefilled[run], list(chain(*candidates[run]))
            roots = [root for root, own in enumerate(candidates[run]) for _ in own]
            inputs = [[prompts[n].tokens[-1], *t[:-1]] for n, t in zip(roots, every, strict=True)]
            tree, paths = pack_tree(inputs, (), roots, [prompt.length - 1 for prompt in prompts])
            past = _joined([p.states[..., :-1, :] for p in prompts if p.states is not None])
            targets = Targets.of(paths, every).to(self.device)
            scores.append(self._log_likelihoods(tree, targets, past))
        return torch.cat(scores).split([len(own) for own in options])

    def new_cache(self, slots: int, max_tokens: int) -> SlotCache:
        return SlotCache()

    def decode(self, cache: SlotCache, slots: Sequence[int], tokens: Tokens) -> Tensor:
        hidden: dict[int, Tensor] = {}
        if any(slot not in cache.prefilled for slot in slots):
            step, inputs = cache.step(slots), np.zeros((max(slots) + 1, 1), np.int64)
            inputs[list(slots), 0] = tokens
            embedded = self.language.embed_tokens(torch.from_numpy(inputs).to(self.device))
            attending = Attending(step.sees, step.with_earlier)
            hidden |= enumerate(self._layers(embedded, step.positions, attending)[:, 0])
        hidden, cache.prefilled = hidden | cache.prefilled, {}
        return self.head(torch.stack([hidden[slot] for slot in slots]))

    @torch.no_grad()
    def explain(self, prompt: Prompt) -> Explanation:
        """The attention of the token that gives the answer's first, over all heads and layers."""
        (chat,) = self.tokenize([prompt])
        sees, layers = torch.ones(1, 1, chat.length, dtype=torch.bool, device=self.device), []

        def record(q: Tensor, k: Tensor, v: Tensor, scale: float) -> None:
            layers.append(attention_weights(q[:, :, -1:].float(), k.float(), sees, scale).mean(1))

        self._read(pack_tree([chat.tokens], chat.pictures)[0], None, record)
        weights, turn_of = torch.stack(layers).mean(0).flatten().cpu(), torch.tensor(chat.turn_of)
        rows = weights[torch.tensor(chat.tokens) < 0].view(-1, self.template.picture_rows)
        maps = [AttentionMap(f"picture {n}", TOWER, shares(each)) for n, each in enumerate(rows, 1)]
        history = (turn_of + 1).bincount(weights, prompt.round + 2)[1 : prompt.round + 2]
        return Explanation(maps, shares(history) if history.any() else [])

    def _pictures(self, dialog: Dialog) -> list[Picture]:
        if not self.features or (rows := dialog.features.get(TOWER)) is None:
            return []
        if len(rows) % (each := self.template.picture_rows):
            raise SeesayError(f"the {TOWER} features have {len(rows)} rows: a picture has {each}")
        return [Picture.of(rows[start : start + each]) for start in range(0, len(rows), each)]

    def _log_likelihoods(self, tree: Tree, targets: Targets, past: Tensor | None) -> Tensor:
        hidden = self._read(tree, past).index_select(0, targets.nodes)
        return sum_log_probabilities(
            hidden, targets.table, targets.count, self.head, past is not None
        )

    def _read(self, tree: Tree, past: Tensor | None, on_layer: OnLayer | None = None) -> Tensor:
        """[T, width]"""
        tree = tree.to(self.device)
        attending = Attending(tree.adjacency, None if past is None else after(past), on_layer)
        return self._layers(tree.embed(self.language.embed_tokens), tree.positions, attending)[0]

    def _layers(self, embedded: Tensor, positions: Tensor, attending: Attending) -> Tensor:
        return self.language(
            inputs_embeds=embedded, position_ids=positions, use_cache=False, attending=attending
        ).last_hidden_state


def _joined(states: Sequence[Tensor | None]) -> Tensor | None:
    known = [each for each in states if each is not None]
    return torch.cat(known, -2) if len(known) > 1 else next(iter(known), None)
