"""The document ConvNet of Denil et al. (2014)."""

from collections.abc import Sequence

from torch import Tensor, nn

from lightning_mil.bags import Batch
from lightning_mil.model.network import Network, Options
from lightning_mil.model.output import ModelOutput
from lightning_mil.nn.convnet import ConvLevel
from lightning_mil.schema import Schema
from lightning_mil.targets import Target
from lightning_mil.text.encoders.convnet import ConvNetEncoder


class DocumentNetwork(Network):
    """Words are convolved into sentence embeddings, and sentences into a document embedding."""

    def __init__(self, options: Options, schema: Schema, target: Target, seed: int) -> None:
        super().__init__(target)
        n_maps, k, dropout = options["n_maps"], options["k"], options["dropout"]
        shape = (options["word_size"], n_maps, options["word_window"], k)
        self.encoder = encoder = ConvNetEncoder(schema.vocabulary, *shape)
        encoder.word_dropout.p, encoder.rescales = dropout, options["rescale_words"]
        self.document_level = ConvLevel(encoder.n_features, n_maps, options["sentence_window"], k)
        last = nn.Linear(self.document_level.n_outputs, target.n_outputs)
        self.head = nn.Sequential(nn.Dropout(dropout), last)

    def sentences(self, sentences: Sequence[str]) -> Tensor:
        return self.encoder.encode_tokens(self.encoder.tokenize(sentences)[0], pad_to=16)

    def documents(self, batch: Batch) -> Tensor:
        encoded = self.sentences(batch.texts(batch.rows[batch.mask]))
        sentences = encoded.new_zeros(*batch.mask.shape, self.encoder.n_features)
        sentences[batch.mask] = encoded
        return self.document_level(sentences, batch.mask)  # type: ignore[no-any-return]

    def forward(self, batch: Batch) -> ModelOutput:
        documents = self.documents(batch)
        outputs = self.objective.to_target_units(self.head(documents).float())
        return ModelOutput.from_padded(batch, outputs[None], batch.mask, documents)
