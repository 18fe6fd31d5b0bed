"""The document ConvNet of Denil et al. (2014), trained on document labels alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_mil.bags import Batch
from lightning_mil.data.view import DataView
from lightning_mil.errors import InputError, require_positive
from lightning_mil.model.convnet import DocumentNetwork
from lightning_mil.nn.classifier import evaluating
from lightning_mil.options import check_options
from lightning_mil.schema import Schema
from lightning_mil.tasks.base import BagTask
from lightning_mil.text.encoders.convnet import ConvNetEncoder, common_words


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

    network_type = DocumentNetwork
    reads_features = False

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
        check_options(DocumentConvNet, locals())
        require_positive(epsilon=epsilon)

    def schema_for(self, data: DataView) -> Schema:
        if (train := data.bags("train")).texts is None:
            raise InputError("The ConvNet needs texts, and this table has only features.")
        texts = train.texts.take(train.rows).to_pylist()
        return replace(
            data.schema,
            vocabulary=common_words(
                texts, train.groups[train.owners], self.options["vocabulary_size"]
            ),
        )

    @property
    def encoder(self) -> ConvNetEncoder:
        """It knows which bags it was trained on, so that it serves no split that tests them."""
        encoder: ConvNetEncoder = self.network.encoder
        encoder.trained_on = self.model.provenance.trained_on
        return encoder

    def configure_optimizers(self) -> Any:
        optimizer = self.adamw(self, self.learning_rate, eps=self.options["epsilon"])
        return [optimizer], [
            torch.optim.lr_scheduler.ExponentialLR(optimizer, self.options["decay"])
        ]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        network = self.network
        loss: Tensor = network.objective(
            network.head(network.documents(batch)).float(), batch.targets
        )
        self.epoch_log.update(loss=loss)
        return loss

    def embed_words(self, words: Sequence[str]) -> Tensor:
        """``(words, word_size)``. An unknown word is zero."""
        ids = [self.encoder.word_ids.get(word.lower(), self.encoder.pad_id) for word in words]
        return self.encoder.word_embeddings.weight.detach()[ids]

    @torch.no_grad()
    def embed_sentences(self, sentences: Sequence[str]) -> Tensor:
        """``(sentences, n_maps * k)``."""
        with evaluating(self):
            return torch.as_tensor(self.network.sentences(sentences))

    @torch.no_grad()
    def embed_document(self, sentences: Sequence[str]) -> Tensor:
        """``(n_maps * k,)``."""
        features = self.embed_sentences(sentences)[None]
        return self.network.document_level(features, torch.ones_like(features[..., 0]) > 0)[0]  # type: ignore[no-any-return]
