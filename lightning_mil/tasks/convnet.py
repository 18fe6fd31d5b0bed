"""The document ConvNet of Denil et al. (2014), trained on document labels alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mil.bags import Batch
from lightning_mil.errors import InputError, require_positive
from lightning_mil.nn.classifier import evaluating
from lightning_mil.nn.convnet import ConvLevel
from lightning_mil.schema import BagSource, Demand
from lightning_mil.tasks.base import BagTask
from lightning_mil.tasks.reading import Reading
from lightning_mil.text.convnet import ConvNetEncoder, common_words


class DocumentConvNet(BagTask):
    """Words are convolved into sentence embeddings, and sentences into a document embedding.

    Once trained, ``encoder`` gives sentence features to any other model.

    Args:
        vocabulary_size: How many of the training set's commonest words get an embedding.
        word_size: Width of a word embedding.
        n_maps: Feature maps at each level.
        word_window: Words that one convolution sees.
        sentence_window: Sentences that one convolution sees.
        k: Values that k-max pooling keeps of each map.
        dropout: Share of the words, and of the document embedding, dropped in training.
        epsilon: AdamW's. A small one moves a rare word as fast as a common one, which over-fits
            a large corpus.
        decay: What the learning rate is multiplied by after each epoch.
        rescale_words: Whether the words that dropout keeps are scaled up. The pooled maxima are
            then larger in training than at test time, which hurts at a high dropout.
    """

    demand = Demand(features=False)

    def __init__(
        self,
        vocabulary_size: int = 30000,
        word_size: int = 32,
        n_maps: int = 24,
        word_window: int = 5,
        sentence_window: int = 3,
        k: int = 2,
        dropout: float = 0.3,
        learning_rate: float = 2e-3,
        epochs: int = 6,
        patience: int = 2,
        epsilon: float = 1e-8,
        decay: float = 1.0,
        rescale_words: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, epochs=epochs, patience=patience, **kwargs)
        self.vocabulary_size, self.word_size, self.n_maps = vocabulary_size, word_size, n_maps
        self.word_window, self.sentence_window = word_window, sentence_window
        require_positive(epsilon=epsilon, decay=decay)
        self.k, self.dropout, self.epsilon, self.decay = k, dropout, epsilon, decay
        self.rescale_words = rescale_words
        self.words: list[str] = []

    def start(self, source: BagSource) -> None:
        source.demand = self.demand
        source.follow(None, {})
        if (train := source.served("train")).texts is None:
            raise InputError("The ConvNet needs texts, and this table has only features.")
        self.words = common_words(train.texts.take(train.rows).to_pylist(), self.vocabulary_size)
        super().start(source)

    def build_layers(self) -> None:
        shape = (self.word_size, self.n_maps, self.word_window, self.k)
        self.encoder = ConvNetEncoder(self.words, *shape)
        self.encoder.word_dropout.p, self.encoder.rescales = self.dropout, self.rescale_words
        width = self.encoder.n_features
        self.document_level = ConvLevel(width, self.n_maps, self.sentence_window, self.k)
        self.head = nn.Sequential(
            nn.Dropout(self.dropout),
            nn.Linear(self.document_level.n_outputs, self.target.n_outputs),
        )

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"words": self.words}

    def restore(self, described: dict[str, Any], rebuild: bool = False) -> None:
        rebuild, self.words = rebuild or self.words != described["words"], described["words"]
        super().restore(described, rebuild)
        self.encoder.seen = self.seen

    def on_train_start(self) -> None:
        self.encoder.seen = self.seen

    def configure_optimizers(self) -> Any:
        optimizer = self.adamw(self, self.learning_rate, eps=self.epsilon)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, self.decay)]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss: Tensor = self.objective(self.head(self._documents(batch)).float(), batch.targets)
        self.track(loss=loss)
        return loss

    def read(self, batch: Batch) -> Reading:
        documents = self._documents(batch)
        outputs = self.objective.to_target_units(self.head(documents).float())
        return Reading.of(batch, outputs[None], batch.mask, documents)

    def embed_words(self, words: Sequence[str]) -> Tensor:
        """``(words, word_size)``. An unknown word is zero."""
        ids = [self.encoder.word_ids.get(word.lower(), self.encoder.pad_id) for word in words]
        return self.encoder.word_embeddings.weight.detach()[ids]

    @torch.no_grad()
    def embed_sentences(self, sentences: Sequence[str]) -> Tensor:
        """``(sentences, n_maps * k)``."""
        with evaluating(self):
            return self._sentences(sentences)

    @torch.no_grad()
    def embed_document(self, sentences: Sequence[str]) -> Tensor:
        """``(n_maps * k,)``."""
        features = self.embed_sentences(sentences)[None]
        return self.document_level(features, torch.ones_like(features[..., 0]) > 0)[0]  # type: ignore[no-any-return]

    def _sentences(self, sentences: Sequence[str]) -> Tensor:
        return self.encoder.encode_tokens(self.encoder.tokenize(sentences)[0], pad_to=16)

    def _documents(self, batch: Batch) -> Tensor:
        encoded = self._sentences(batch.texts(batch.rows[batch.mask]))
        sentences = encoded.new_zeros(*batch.mask.shape, self.encoder.n_features)
        sentences[batch.mask] = encoded
        return self.document_level(sentences, batch.mask)  # type: ignore[no-any-return]
