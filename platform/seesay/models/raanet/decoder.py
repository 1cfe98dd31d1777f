"""Writing answers with the generative decoder, a word at a time."""

from collections.abc import Sequence

from torch import Tensor, nn

from seesay.models.raanet.lstm import PrefixLstm, grow
from seesay.models.raanet.vocabulary import END, START


class LstmDecoder:
    start_token = START
    end_token = END

    def __init__(
        self, embedding: nn.Embedding, lstm: PrefixLstm, head: nn.Linear, slots: int
    ) -> None:
        self.embedding, self.lstm, self.head = embedding, lstm, head
        self.states = embedding.weight.new_zeros(2, slots, lstm.width)  # hidden, then cell

    def start(self, slots: Sequence[int], encoded: Tensor) -> None:
        self.states[:, list(slots)] = encoded

    def step(self, slots: Sequence[int], tokens: Sequence[int]) -> Tensor:
        forest = grow([[token] for token in tokens], range(len(slots))).to(self.states.device)
        before = self.states[:, list(slots)].unbind()
        hidden, cell = self.lstm(self.embedding(forest.vocabulary), forest, before)
        self.states[0, list(slots)], self.states[1, list(slots)] = hidden, cell
        return self.head(hidden)

    def fork(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        self.states[:, list(slots)] = self.states[:, list(sources)]
