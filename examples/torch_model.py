"""SmolLM2 through torch.compile: the same tokens as eager PyTorch, sooner, and what ran where.

The timed request is longer than any before it, as a server's next one may be. It needs `transformers`, and
downloads the model's 270 MB once.
"""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tilewright.torch_backend import record

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME)
# Dynamo captures the model for one length, and again for all lengths once it has seen another.
WARM_UP = "Water boils at", "The capital of France is"
REQUEST = (
    "Isaac Newton published the Principia in 1687, and it became the basis of classical mechanics. "
    "The three laws of motion that it sets out are"
)


def generate(text, count):
    start = time.perf_counter()
    prompt = tokenizer(text, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=count, do_sample=False)[0]
    return tokenizer.decode(tokens), time.perf_counter() - start


generate(WARM_UP[0], 1)  # reads the weights from disk
expected, eager_seconds = generate(REQUEST, 32)

model.forward = torch.compile(model.forward, backend="tilewright", options={"freeze": True})
with record() as report:
    for text in WARM_UP:
        generate(text, 16)
text, seconds = generate(REQUEST, 32)

print(report, text, sep="\n\n")
print(f"\nThe same as eager: {text == expected}. Eager {eager_seconds:.2f} s, Tilewright {seconds:.2f} s")
