"""A tiny text encoder with random weights, and made-up notes that it can tell apart."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch

from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.app.drafting.encoders import describe_encoder
from tests.examples import write_csv

# No message, study or page has these words for a reason of its own.
WORDS = {"well": ["zestful", "sprightly", "rosy"], "ill": ["queasy", "feverish", "wheezy"]}
FILLERS = ["quince", "walnut", "yonder", "bramble", "thimble", "kestrel"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", ",", *WORDS["well"], *WORDS["ill"], *FILLERS]
TOKENS = 24


@cache
def tiny_encoder(architecture="bert"):
    """The folder of an encoder of one layer, as `save_pretrained` writes it."""
    import tokenizers
    from transformers import AutoConfig, AutoModel

    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    numbers = {word: number for number, word in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(numbers, unk_token="[UNK]"))  # noqa: S106
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(VOCABULARY[:4])
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if architecture == "distilbert" else "intermediate_size": 32}
    sizes["max_position_embeddings"] = TOKENS + 2 * (architecture not in ("bert", "distilbert"))
    config = AutoConfig.for_model(architecture, vocab_size=len(numbers), pad_token_id=0, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = AutoModel.from_config(config)
        network.embeddings.word_embeddings.weight.detach().normal_(std=0.2)
    network.save_pretrained(folder)
    return folder


def model_keys(architecture="bert", **more):
    """A study's `[model]` for the tiny encoder."""
    found = describe_encoder(str(tiny_encoder(architecture)))
    keys = {"name": "encoder", "weights": found.folder, "sha256": found.sha256}
    return keys | {"encoder": found.keys.model_dump()} | more


def data_keys():
    keys = {"kind": "text", "text": "note", "label": "state", "max_tokens": TOKENS}
    return keys | {"classes": ["well", "ill"]}


def token_rows(count, generator):
    """Rows of tokens of unequal length, as the reader gives them."""
    x = torch.randint(len(VOCABULARY), (count, TOKENS), generator=generator, dtype=torch.int32)
    lengths = torch.randint(3, TOKENS, (count, 1), generator=generator)
    return x.masked_fill(torch.arange(TOKENS) >= lengths, -1)


def note_rows(seed, count=60):
    rng, rows = np.random.default_rng(seed), [["note", "state"]]
    for number in range(count):
        state = list(WORDS)[number % 2]
        words = [*rng.choice(WORDS[state], 4), *rng.choice(FILLERS, rng.integers(2, 6))]
        rows.append([" ".join(rng.permutation(words)), state])
    return rows


def write_notes(folder, count=60):
    """Three sites' files and the target's."""
    names = enumerate(["a", "b", "c", "target"])
    return [write_csv(folder / f"{name}.csv", note_rows(seed, count)) for seed, name in names]


def text_study(folder, count=60, **options):
    *sites, target = write_notes(folder, count)
    encoder, out = str(tiny_encoder()), folder / "study.toml"
    draft_study(sites, target, "state", out, text="note", encoder=encoder, **options)
    return Study.load(out, {"rounds": 2})


def words_in(content):
    """The words of the notes that these bytes hold."""
    return [word for word in VOCABULARY[5:] if word.encode() in content]
