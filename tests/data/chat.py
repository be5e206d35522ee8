"""A small tokenizer, and chat templates in the manner of published ones."""

from pydoc_data.topics import topics

import tokenizers

SPECIAL = ["<s>", "</s>", "<|start|>", "<|end|>"]
# [[ and ]] stand around what the assistant writes.
TEMPLATES = {
    "headers and a default system message": (
        "{% if messages[0].role != 'system' %}<|start|>system\nBe kind.<|end|>\n{% endif %}"
        "{% for m in messages %}{{ '<|start|>' + m.role + '\n' }}"
        "{% if m.role == 'assistant' %}[[{{ m.content }}<|end|>]]{% else %}{{ m.content }}<|end|>{% endif %}"
        "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
    ),
    "a start token and trimmed turns": (
        "{{ bos_token }}{% for m in messages %}{{ '<|start|>' + m.role + ':\n\n' }}"
        "{% if m.role == 'assistant' %}[[{{ m.content | trim }}<|end|>]]"
        "{% else %}{{ m.content | trim }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start|>assistant:\n\n' }}{% endif %}"
    ),
    "the system message moves to the last question": (
        "{{ bos_token }}{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
        "{% for m in messages %}{% if m.role == 'system' %}{% continue %}{% elif m.role == 'user' %}[INST] "
        "{% if m is sameas asked[-1] and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }} [/INST]{% else %}[[{{ m.content + eos_token }}]]{% endif %}{% endfor %}"
    ),
    "the last turn ends with another token": (
        "{% for m in messages %}{{ '<|start|>' + m.role + '\n' }}"
        "{% if m.role == 'assistant' %}[[{{ m.content }}{{ eos_token if loop.last else '<|end|>' }}]]"
        "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
    ),
    "a last end-of-text token": (
        "{% for m in messages %}{{ m.role | tojson }}{{ '\n' }}"
        "{% if m.role == 'assistant' %}[[{{ m.content }}<|end|>]]{% else %}{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}{{ '\"assistant\"\n' if add_generation_prompt else eos_token }}"
    ),
}


def marked(template):
    return template.replace("[[", "{% generation %}").replace("]]", "{% endgeneration %}")


def unmarked(template):
    return template.replace("[[", "").replace("]]", "")


def save_tokenizer(folder, template):
    """It adds a start token of its own, and pads with the end-of-turn token."""
    from transformers import PreTrainedTokenizerFast

    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator([topics["types"][:4000]], 320, show_progress=False, special_tokens=SPECIAL)
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(inner.to_str()),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<|end|>",
        chat_template=template,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
