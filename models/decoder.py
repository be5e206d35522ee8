"""The causal model that GPT-2, GPT-NeoX and InternLM are, each with its own block."""

import torch
from torch import Tensor, nn

from accel import ops
from accel.errors import ModelError
from accel.models.config import ModelConfig
from accel.models.context import Context, KeyValueCache, check_input_ids, check_shape, nearest
from accel.models.layers import Embedding
from accel.models.losses import row_loss
from accel.models.transformer import Transformer


class Decoder(Transformer):
    def __init__(self, config: ModelConfig, blocks: list[nn.Module], norm: nn.Module) -> None:
        super().__init__(config, Embedding(config), blocks)
        self.norm = norm
        if config.predicts_tokens:
            self.head = self.vocabulary_head(bias=False)
        elif config.classifies:
            self.classifier = ops.Linear(config.hidden, len(config.labels), bias=False)
        else:
            self.regressor = ops.Linear(config.hidden, 1, bias=False)
        self.finish()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        document_ids: Tensor | None = None,
        cache: KeyValueCache | None = None,
        last_only: bool = False,
        hidden_only: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        """Logits, or with `labels` a dict with "loss". A language model's labels are already shifted.

        `document_ids` [B, S] keep a row's documents apart: each run of equal ids attends only to itself, and
        its positions start at 0.
        With a `cache`, `input_ids` are the new tokens and `attention_mask` covers the cached ones too.
        `last_only` gives the logits of the last position alone. `hidden_only` stops after the last block,
        as a pipeline stage without the heads does.
        """
        check_input_ids(input_ids)
        if token_type_ids is not None:
            raise ModelError(f"{self.config.family} has no token types. Leave token_type_ids out.")
        if (cache or last_only) and (labels is not None or not self.config.predicts_tokens):
            raise ModelError("cache and last_only are for a language model's logits. Leave them out here.")

        needed = last = None
        if not self.config.predicts_tokens:
            last = self._last_tokens(input_ids, attention_mask)
            needed = torch.arange(input_ids.shape[1], device=last.device) == last[:, None]
        elif labels is not None:
            check_shape("labels", labels, *input_ids.shape)
            needed = nearest(labels) != ops.IGNORED
        context = Context(
            self.config,
            input_ids,
            attention_mask,
            causal=True,
            needed=needed,
            cache=cache,
            document_ids=document_ids,
        )
        hidden = self.encode(input_ids, context)
        if cache:
            cache.length += context.length
        if hidden_only:
            return hidden

        if last is not None:
            hidden = self.norm(context.select_one_a_row(hidden, last))
            outputs = self.classifier(hidden) if self.config.classifies else self.regressor(hidden)
            return outputs if labels is None else row_loss(self.config.task, outputs, labels, self.training)
        if labels is not None:
            hidden, targets = context.labelled(hidden, labels)
            return {"loss": self.head(self.norm(hidden), targets)}
        hidden = context.without_prompt(hidden)
        return self.head(self.norm(hidden[:, -1:] if last_only else hidden))

    def _last_tokens(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """The column of each row's last token that is not padding."""
        if attention_mask is not None:
            check_shape("attention_mask", attention_mask, *input_ids.shape)
            real = nearest(attention_mask) != 0
        else:
            real = nearest(input_ids) != (-1 if self.config.padding_id is None else self.config.padding_id)
        return (torch.arange(input_ids.shape[1], device=real.device) * real).amax(1)
