"""SmolLM2 through torch.compile: the same tokens as eager PyTorch, sooner, and what ran where.

It needs `transformers`, and downloads the model's 270 MB once.
"""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tilewright.torch_backend import record

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer("The three laws of motion are", return_tensors="pt").input_ids


def generate():
    start = time.perf_counter()
    tokens = model.generate(prompt, max_new_tokens=32, do_sample=False)[0]
    return tokenizer.decode(tokens), time.perf_counter() - start


generate()  # the first call reads the weights from disk
expected, eager_seconds = generate()

model.forward = torch.compile(model.forward, backend="tilewright")
with record() as report:
    generate()  # the first call compiles
text, seconds = generate()

print(report, text, sep="\n\n")
print(f"\nThe same as eager: {text == expected}. Eager {eager_seconds:.2f} s, Tilewright {seconds:.2f} s")
