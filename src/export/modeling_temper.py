"""A text classifier that Temper trained: a linear head on hidden states and n-grams.

    from transformers import pipeline
    classify = pipeline("text-classification", model=FOLDER, trust_remote_code=True)
    classify(["Where is my parcel?"])

Temper copies this file into each export that has a classification head.
"""

import math
import re
import string
import unicodedata
import zlib
from collections import Counter
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils import cached_file

CHARACTER_BIT = 1 << 23
WHITESPACE = " \t\n\f\r"
MAX_CHARS_PER_TOKEN = 16


def split_at(separators: str, text: str) -> list[str]:
    return [word for word in re.split(f"[{re.escape(separators)}]", text) if word]


def count_ngrams(text: str) -> list[Counter[int]]:
    """Counts the hashes of a text's words and word pairs, and those of its character n-grams."""

    def hashed(ngram: str) -> int:
        return zlib.crc32(ngram.encode()) % CHARACTER_BIT

    text = text.lower()
    words = split_at(WHITESPACE + string.punctuation, text)
    pairs = [" ".join(words[start : start + 2]) for start in range(len(words) - 1)]
    of_characters: Counter[int] = Counter()
    for word in split_at(WHITESPACE, text):
        padded = f" {word} "
        for length in range(2, 6):
            for start in range(len(padded) - length + 1):
                of_characters[CHARACTER_BIT | hashed(padded[start : start + length])] += 1
    return [Counter(hashed(ngram) for ngram in words + pairs), of_characters]


def with_squared_norm(rows: torch.Tensor, squared_norm: float) -> torch.Tensor:
    return rows * (squared_norm / (rows.square().sum(-1, keepdim=True) + 1e-12)).sqrt()


class TemperForSequenceClassification(PreTrainedModel):  # type: ignore[misc]
    """The decoder with its head. `classify` takes texts, and `forward` their token ids."""

    _supports_sdpa = True

    def __init__(self, decoder: Any, tokenizer: Any, head: dict[str, torch.Tensor]) -> None:  # noqa: ANN401
        super().__init__(decoder.config)
        self.decoder = decoder
        self.tokenizer = tokenizer
        self.settings = decoder.config.classification_head
        self.head = {name.removeprefix("classifier."): tensor for name, tensor in head.items()}
        hashes = self.head["ngram_hashes"][0].long().tolist()
        self.ngram_indices = {ngram: index for index, ngram in enumerate(hashes)}
        self.idf = self.head["ngram_idf"][0].tolist()

    @classmethod
    def from_pretrained(cls, path: str, *_: object, **options: object) -> PreTrainedModel:
        hub_names = ["cache_dir", "revision", "token", "local_files_only"]
        hub_options = {name: options[name] for name in hub_names if name in options}
        decoder_options = {
            name: options[name] for name in ["dtype", "device_map"] if name in options
        }
        decoder = AutoModel.from_pretrained(path, **hub_options, **decoder_options)
        tokenizer = AutoTokenizer.from_pretrained(path, **hub_options)
        head = load_file(cached_file(path, "classification_head.safetensors", **hub_options))
        return cls(decoder, tokenizer, head).eval()

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: object
    ) -> SequenceClassifierOutput:
        """The n-grams are of characters, so the ids are turned back into text."""
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        rows = [ids[kept.bool()] for ids, kept in zip(input_ids, mask, strict=True)]
        texts = self.tokenizer.batch_decode(
            rows, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return SequenceClassifierOutput(logits=self.classify(texts))

    def classify(self, texts: list[str]) -> torch.Tensor:
        """Returns calibrated logits, [texts, labels]."""
        inputs = [unicodedata.normalize("NFC", text.strip()) for text in texts]
        messages = [self.settings["prompt"].replace("{input}", text) for text in inputs]
        of_ngrams = torch.stack([self.ngram_logits(message) for message in messages])
        of_states = self.features(messages) @ self.head["weight"].T
        return of_states + self.head["bias"] + of_ngrams + self.head["ngram_bias"]

    def features(self, messages: list[str]) -> torch.Tensor:
        settings = self.settings
        spaced = [" " + text[: MAX_CHARS_PER_TOKEN * settings["max_tokens"]] for text in messages]
        encoded = self.tokenizer(spaced, add_special_tokens=False, split_special_tokens=True)
        rows = [
            torch.tensor([settings["start_token_id"], *ids][: settings["max_tokens"]])
            for ids in encoded["input_ids"]
        ]
        # The padding follows each text, so no token of the text attends to it.
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.decoder.device)
        output = self.decoder(padded, output_hidden_states=True, use_cache=False)
        layers = [output.hidden_states[layer].float().cpu() for layer in settings["layers"]]
        states = with_squared_norm(torch.stack(layers, 2), 1.0)  # [texts, tokens, layers, hidden]

        weights = self.head["token_weights"][padded.cpu(), 0]  # [texts, tokens]
        for index, row in enumerate(rows):
            weights[index, 0] = 0
            weights[index, len(row) :] = 0
        means = torch.einsum("bt,btlh->blh", weights / weights.sum(1, keepdim=True), states)
        last = torch.stack([states[index, len(row) - 1] for index, row in enumerate(rows)])
        pooled = torch.cat([means, last[:, -settings["last_token_layers"] :]], 1).flatten(1)
        standardised = (pooled - self.head["feature_mean"]) * self.head["feature_scale"]
        width = means[0].numel()
        of_means = with_squared_norm(standardised[:, :width], settings["mean_squared_norm"])
        of_last = with_squared_norm(standardised[:, width:], settings["last_token_squared_norm"])
        return torch.cat([of_means, of_last], 1)

    def ngram_logits(self, message: str) -> torch.Tensor:
        indices: list[int] = []
        values: list[float] = []
        for counts in count_ngrams(message):
            # The last entry of `idf` is that of an unknown n-gram, which counts only for the norm.
            found = [self.ngram_indices.get(ngram, -1) for ngram in counts]
            tf_idf = [
                (1 + math.log(count)) * self.idf[index]
                for index, count in zip(found, counts.values(), strict=True)
            ]
            scale = math.sqrt(0.5 * self.settings["ngram_squared_norm"]) / (
                math.hypot(*tf_idf) or 1
            )
            for index, value in zip(found, tf_idf, strict=True):
                if index >= 0:
                    indices.append(index)
                    values.append(scale * value)
        return torch.tensor(values) @ self.head["ngram_weight"][torch.tensor(indices).long()]
