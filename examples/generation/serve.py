"""Answer a question, using the folder that save.py wrote.

python examples/generation/serve.py smollm "Why is the sky blue?"
"""

import json
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import tilewright as tw

folder, question = sys.argv[1:]
tokenizer, decode = Tokenizer.from_file(f"{folder}/tokenizer.json"), tw.load(f"{folder}/plan.safetensors")
chat, stream = json.loads(Path(folder, "chat.json").read_text()), DecodeStream()

tokens = tokenizer.encode(chat["prompt"].replace("QUESTION", question), add_special_tokens=False).ids
past = 0
while True:
    token = int(decode(np.array(tokens), past).argmax())
    past, tokens = past + len(tokens), [token]
    if token == chat["stop"] or past == chat["context"]:
        break
    print(stream.step(tokenizer, token) or "", end="", flush=True)
print()
