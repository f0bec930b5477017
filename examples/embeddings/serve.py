"""Compare sentences with the first one, using the folder that save.py wrote.

python examples/embeddings/serve.py minilm "A cat sleeps." "The kitten naps." "Shares fell."
"""

import sys

import numpy as np
from tokenizers import Tokenizer

import tilewright as tw

folder, *sentences = sys.argv[1:]
tokenizer, embed = Tokenizer.from_file(f"{folder}/tokenizer.json"), tw.load(f"{folder}/plan.safetensors")

batch = tokenizer.encode_batch(sentences)
vectors = embed(np.array([x.ids for x in batch]), np.array([x.attention_mask for x in batch]))
for sentence, similarity in zip(sentences, vectors @ vectors[0], strict=True):
    print(f"{similarity:.4f} {sentence}")
