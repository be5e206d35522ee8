import pytest
import torch

from accel.errors import AccelError
from accel.models import generate, stream
from accel.models.generation import Sampling
from tests.models.tiny import DECODERS, tiny

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15]]


def greedy_by_hand(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids[-model.config.max_positions :]]))[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("soft_prompt", [0, 2])
@pytest.mark.parametrize("family", DECODERS)
def test_a_cached_left_padded_batch_equals_each_prompt_alone(accelerator, family, soft_prompt):
    model = tiny(family, soft_prompt=soft_prompt, tied=False)
    # Twelve more tokens take the longest prompt past the model's sixteen positions.
    expected = [greedy_by_hand(model, prompt, 12) for prompt in PROMPTS]
    assert len({token for row in expected for token in row}) > 2
    model.to(accelerator.device)
    assert generate(model, PROMPTS, max_tokens=12, temperature=0) == expected
    assert generate(model, PROMPTS, max_tokens=12, temperature=0, cache=False) == expected


def test_the_cache_feeds_one_token_a_step_and_a_stream_is_lazy():
    model, lengths = tiny("gpt2"), []
    model.embedding.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    tokens = stream(model, PROMPTS[0], max_tokens=4, temperature=0)
    next(tokens)
    assert lengths == [7] and torch.is_grad_enabled() and model.training
    assert len(list(tokens)) == 3
    assert lengths == [7, 1, 1, 1]


def test_a_prompt_longer_than_the_model_is_read_from_its_end():
    model, prompt = tiny("gpt2"), list(range(40))
    assert list(stream(model, prompt, max_tokens=5, temperature=0)) == greedy_by_hand(model, prompt, 5)


def test_each_row_stops_at_its_own_end_of_text():
    free = generate(tiny("neox"), PROMPTS, max_tokens=8, temperature=0)
    model = tiny("neox", eos_id=(eos := free[0][2]))
    expected = [row[: row.index(eos)] if eos in row else row for row in free]
    assert len({len(row) for row in expected}) > 1
    assert generate(model, PROMPTS, max_tokens=8, temperature=0) == expected
    assert generate(model, PROMPTS, max_tokens=8, temperature=0, stop_at_eos=False) == free
    assert generate(model, [[]], max_tokens=3, temperature=0) == generate(
        model, [[eos]], max_tokens=3, temperature=0
    )


def test_a_seed_gives_the_same_text_on_every_backend(accelerator):
    model = tiny("internlm", dropout=0.5)
    expected = generate(model, PROMPTS, max_tokens=6, seed=3)
    assert generate(model, PROMPTS, max_tokens=6, seed=4) != expected
    assert generate(model.to(accelerator.device), PROMPTS, max_tokens=6, seed=3) == expected


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 99}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"vocab_size": 2}, [0.2, 0.8, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(options, shares):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(20000, -1)
    counts = Sampling(**options).choose(logits, torch.Generator().manual_seed(0)).bincount(minlength=4)
    assert (counts / 20000).tolist() == pytest.approx(shares, rel=0.1, abs=0)


@pytest.mark.parametrize(
    ("family", "prompt", "options", "message"),
    [
        ("bert", [1], {}, 'task="lm"'),
        ("gpt2", [], {}, "prompt is empty"),
        ("gpt2", "text", {}, "token numbers"),
        ("gpt2", [53], {}, "own tokenizer"),
        ("gpt2", [1], {"temperature": float("nan")}, "^temperature"),
        ("gpt2", [1], {"top_p": 0}, "^top_p"),
        ("gpt2", [1], {"top_k": -1}, "^top_k"),
        ("gpt2", [1], {"max_tokens": -1}, "^max_tokens"),
    ],
)
def test_bad_input_is_refused_before_the_first_token(family, prompt, options, message):
    with pytest.raises(AccelError, match=message):
        stream(tiny(family), prompt, **options)


def test_a_diverged_model_says_so():
    model = tiny("gpt2")
    model.norm.weight.data[0] = torch.nan
    with pytest.raises(AccelError, match="not finite"):
        generate(model, [[1]])
