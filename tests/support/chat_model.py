"""A tiny checkpoint with a tokenizer and a chat template. Each token is one printable character."""

import string

import tokenizers
import torch
import transformers

from support.models import VOCABULARY, tiny_model

TEMPLATE = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }};{% endfor %}{{ '[a]' if add_generation_prompt }}"
CONTEXT = 50_000  # the model has no stop token, so an answer without a limit outlasts any test


def character_tokenizer():
    letters = {letter: index for index, letter in enumerate(string.printable[:95] + "\n")}
    assert len(letters) == VOCABULARY
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)


def save_chat_model(folder, family="qwen3_moe"):
    tiny_model(family, max_position_embeddings=CONTEXT).save_pretrained(folder)
    character_tokenizer().save_pretrained(folder)
    return folder


def greedy(model, prompt, count):
    """The text that follows a text, or that answers a list of messages."""
    tokenizer = character_tokenizer()
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    ids = torch.tensor([tokenizer.encode(prompt)], device=model.device)
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return tokenizer.decode(tokens[0, ids.shape[1] :])


def user(text):
    return [{"role": "user", "content": text}]
