"""The bidirectional model under masked-LM, next-sentence, classification and regression heads."""

import torch
from torch import Tensor, nn

from accel import ops
from accel.errors import ModelError
from accel.host_copies import host_copy
from accel.models.config import ModelConfig
from accel.models.context import Context, check_input_ids, check_shape, nearest
from accel.models.layers import Embedding, LayerNorm, dropout
from accel.models.losses import Term, classification, regression, row_loss
from accel.models.transformer import Transformer

# The heads of each task, in the order of the columns of `weights`.
HEADS = {
    "mlm": ("mlm",),
    "classify": ("classify",),
    "regress": ("regress",),
    "pretrain": ("mlm", "next_sentence"),
    "multitask": ("mlm", "next_sentence", "classify", "regress"),
}


class Transform(nn.Module):
    """What a state passes through before the vocabulary."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.approximate = config.gelu
        self.dense = ops.Linear(config.hidden, config.hidden)
        self.norm = LayerNorm(config)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(ops.gelu(self.dense(hidden), self.approximate))


class Encoder(Transformer):
    def __init__(self, config: ModelConfig, blocks: list[nn.Module]) -> None:
        super().__init__(config, Embedding(config, types_and_norm=True), blocks)
        self.heads = HEADS[config.task]
        if config.predicts_tokens:
            self.transform = Transform(config)
            self.head = self.vocabulary_head(bias=True)
        if config.task != "mlm":
            self.pooler = ops.Linear(config.hidden, config.hidden)
        if "next_sentence" in self.heads:
            self.next_sentence = ops.Linear(config.hidden, 2)
        if config.classifies:
            self.classifier = ops.Linear(config.hidden, len(config.labels))
        if config.regresses:
            self.regressor = ops.Linear(config.hidden, 1)
        self.finish()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        document_ids: Tensor | None = None,
        masked_positions: Tensor | None = None,
        next_sentence: Tensor | None = None,
        class_labels: Tensor | None = None,
        scores: Tensor | None = None,
        weights: Tensor | None = None,
        head: str | None = None,
        hidden_only: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        """The logits of `head` (default: the task's first), or with `labels` a dict with "loss".

        `masked_positions` [B, P], filled up with -1, lists where `labels` are. It is read only if the host
        has no copy of `labels`, and then spares a device the vocabulary at every other position.
        `document_ids` [B, S] keep a row's documents apart, as in the causal models.
        `weights` [B, heads] scale each head's summed loss before
        the mean over rows; without them each head gives its mean over this batch. `hidden_only` stops after
        the last block, as a pipeline stage without the heads does.
        """
        check_input_ids(input_ids)
        targets = {"next_sentence": next_sentence, "classify": class_labels, "regress": scores}
        head = self._check_call(input_ids, token_type_ids, labels, targets, head)

        needed = None
        if labels is not None and self.config.predicts_tokens:
            needed = nearest(labels) != ops.IGNORED
        elif labels is not None or head != "mlm":
            needed = torch.zeros(input_ids.shape, dtype=torch.bool, device="cpu")
        if needed is not None and self.config.task != "mlm":
            # The pooler reads each row's first token.
            needed = needed | (torch.arange(input_ids.shape[1], device=needed.device) == 0)
        context = Context(
            self.config, input_ids, attention_mask, causal=False, needed=needed, document_ids=document_ids
        )
        hidden = self.encode(input_ids, context, token_type_ids)
        if hidden_only:
            return hidden

        if labels is None and head == "mlm":
            return self.head(self.transform(context.without_prompt(hidden)))
        if labels is None or not self.config.predicts_tokens:
            outputs = self._row_outputs(head, self._pool(hidden, context))
            return outputs if labels is None else row_loss(head, outputs, labels, self.training)
        masked_loss = self._masked_loss(hidden, context, labels, masked_positions)
        if self.config.task == "mlm":
            return {"loss": masked_loss}

        masked = (labels != ops.IGNORED).sum()
        total = masked_loss.float() * masked
        terms = [Term(total, {} if self.training else {"mlm_loss": total}, masked)]
        pooled = self._pool(hidden, context)
        terms += [self._row_term(name, pooled, targets[name]) for name in self.heads[1:]]
        return _combine(terms, weights, len(input_ids))

    def _masked_loss(
        self, hidden: Tensor, context: Context, labels: Tensor, positions: Tensor | None
    ) -> Tensor:
        if positions is None or host_copy(labels) is not None:
            states, targets = context.labelled(hidden, labels)
        else:
            columns = positions.clamp(min=0)
            rows = torch.arange(len(labels), device=labels.device)[:, None].expand_as(columns)
            states = context.select(hidden, rows.flatten(), columns.flatten())
            targets = labels.gather(1, columns).masked_fill(positions < 0, ops.IGNORED).flatten()
        return self.head(self.transform(states), targets)

    def _pool(self, hidden: Tensor, context: Context) -> Tensor:
        first = torch.zeros(context.rows, dtype=torch.long, device="cpu")
        return self.pooler(context.select_one_a_row(hidden, first)).tanh()

    def _row_outputs(self, head: str, pooled: Tensor) -> Tensor:
        if head == "next_sentence":
            return self.next_sentence(pooled)
        pooled = dropout(pooled, self.config.dropout_of("classifier"), self.training)
        return self.classifier(pooled) if head == "classify" else self.regressor(pooled)

    def _row_term(self, head: str, pooled: Tensor, targets: Tensor | None) -> Term:
        """A head without targets still runs: sharded ranks must all call the same modules."""
        outputs = self._row_outputs(head, pooled)
        if targets is None:
            absent = torch.nan if head == "regress" else ops.IGNORED
            targets = torch.full((len(pooled),), absent, device=pooled.device)
        if head == "regress":
            return regression(outputs, targets, None if self.training else "mae")
        metric = "accuracy" if head == "classify" else "next_sentence_accuracy"
        return classification(outputs, targets, None if self.training else metric)

    def _check_call(
        self,
        input_ids: Tensor,
        token_type_ids: Tensor | None,
        labels: Tensor | None,
        targets: dict[str, Tensor | None],
        head: str | None,
    ) -> str:
        """Return the head that is asked for."""
        if token_type_ids is not None:
            check_shape("token_type_ids", token_type_ids, *input_ids.shape)
        if labels is not None and self.config.predicts_tokens:
            check_shape("labels", labels, *input_ids.shape)
        if head is not None and head not in self.heads:
            raise ModelError(f"This model has no head {head!r}. It has {', '.join(self.heads)}.")
        for name, target in targets.items():
            if target is not None and (labels is None or name not in self.heads[1:]):
                raise ModelError(
                    f"Targets for {name} go with masked-LM labels, in the task pretrain or multitask. "
                    "A model with one head takes its targets as labels."
                )
        return head or self.heads[0]


def _combine(terms: list[Term], weights: Tensor | None, rows: int) -> dict[str, Tensor]:
    if weights is None:
        scales = [1 / term.items.clamp(min=1) for term in terms]
    else:
        check_shape("weights", weights, rows, len(terms))
        # A column is one number, repeated so that it survives any split of the rows.
        scales = list(weights.float().amax(0) / rows)
    result = {
        "loss": torch.stack([term.loss * scale for term, scale in zip(terms, scales, strict=True)]).sum()
    }
    for term, scale in zip(terms, scales, strict=True):
        result |= {name: total * scale for name, total in term.metrics.items()}
    return result
