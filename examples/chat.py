"""Chat with a mixture-of-experts model through ex_kernels, on a GPU or the CPU.

python examples/chat.py                           # a conversation; an empty line ends it
python examples/chat.py "Why is the sky blue?"    # one answer for each prompt, as one batch
python examples/chat.py --compare --dtype float32 --device cpu "Hi!" "Name three rivers."
"""

from __future__ import annotations

import argparse
import logging
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ex_kernels.transformers
from ex_kernels.transformers.commands.chat import converse
from ex_kernels.transformers.commands.settings import Settings

Conversation = list[dict[str, str]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a Hub name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], help="float16 on a GPU, else float32")
    parser.add_argument("--int4", action="store_true", help="quantise the experts to 4 bits")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--compare", action="store_true", help="fail unless stock transformers gives the same tokens")
    arguments = parser.parse_args()
    if arguments.compare and not arguments.prompts:
        parser.error("--compare needs prompts")
    return arguments


def answer(model: Any, tokenizer: Any, conversations: list[Conversation], **options: Any) -> torch.Tensor:
    """The greedy new tokens of each conversation."""
    inputs = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs.to(model.device), do_sample=False, **options)
    return tokens[:, inputs["input_ids"].shape[1] :]


def main() -> None:
    arguments = parse_arguments()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ex_kernels").setLevel(logging.INFO)
    dtype = arguments.dtype or ("float32" if arguments.device == "cpu" else "float16")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(arguments.device)
    batch = [[{"role": "user", "content": prompt}] for prompt in arguments.prompts]
    stock = answer(model, tokenizer, batch, max_new_tokens=arguments.max_new_tokens) if arguments.compare else None

    ex_kernels.transformers.patch(model, int4=arguments.int4)

    if not batch:
        return converse(model, tokenizer, Settings(arguments.max_new_tokens, temperature=0))
    tokens = answer(model, tokenizer, batch, max_new_tokens=arguments.max_new_tokens)
    print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n\n")
    if stock is not None:
        if not torch.equal(tokens, stock):
            sys.exit("The tokens differ from those of stock transformers.")
        print(f"\nAll {tokens.numel()} tokens equal those of stock transformers.")


if __name__ == "__main__":
    main()
