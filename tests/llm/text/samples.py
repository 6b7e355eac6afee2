"""Texts, and checkpoint tokenizers of the kinds that are too large or too gated to download."""

import json

import tokenizers
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

CORPUS = (
    "The smith heats the iron in the forge until it glows, and then she hammers it on the anvil.",
    "What is the capital of France? It's Paris, and we'll be there in 1234 or 2025 days.",
    "A user asks, the system sets the rules, and the assistant answers: hello, héllo world!\n\n",
    "def count(items):\n    total = 0\n    for item in items:\n        total += 100\n",
)
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
MISTRAL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'assistant' %} {{ m.content + eos_token }}"
    "{% else %}[INST] {{ m.content }}[/INST]{% endif %}{% endfor %}"
)

_FRAGMENTS = [
    *(" ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u2028", "\u3000", "\ufeff"),
    *("the", " forge", "Hello", "WORLD", "'s", "'LL", "1", "2025", "3.14", "½", "٣", "!?", "..."),
    *(
        "é",
        "e\u0301",
        "中文",
        "한글",
        "नमस्ते",
        "🦙",
        "👩\u200d🔬",
        "\U000e0041",
        "<",
        "|>",
        "<0x41>",
    ),
]


def texts(*extra, alphabet=None):
    """Return a strategy for texts that mix awkward fragments, `extra`, and any characters."""
    characters = st.characters(codec="utf-8") if alphabet is None else alphabet
    fragment = st.sampled_from([*extra, *_FRAGMENTS])
    return st.lists(st.one_of(fragment, fragment, st.text(characters, max_size=3))).map("".join)


def plain_gguf(metadata):
    """Return the keys that another program's converter would have written."""
    return {key: value for key, value in metadata.items() if not key.startswith("fucina.")}


def edit_json(path, **changes):
    content = json.loads(path.read_text("utf-8")) if path.exists() else {}
    path.write_text(json.dumps(content | changes), "utf-8")


def _train(tokenizer, **options):
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=420, show_progress=False, **options)
    tokenizer.train_from_iterator(CORPUS, trainer)


def save_llama3(folder):
    """Byte-level BPE whose post-processor and template both add BOS, with three stop ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(LLAMA3_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    _train(tokenizer, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    description = json.loads(tokenizer.to_str())
    vocabulary = description["model"]["vocab"]
    vocabulary["WORLD"] = len(vocabulary)  # No merge makes it.
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))

    names = ("begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eom_id", "eot_id")
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    bos, eos, _, _, eom, eot = (tokenizer.token_to_id(f"<|{name}|>") for name in names)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", bos)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        bos_token="<|begin_of_text|>",
        eos_token="<|end_of_text|>",
        chat_template=LLAMA3_TEMPLATE,
    )
    edit_json(folder / "config.json", model_type="llama")
    edit_json(folder / "generation_config.json", eos_token_id=[eos, eom, eot])
    return folder


def save_sentencepiece(folder, model_type="mistral", **settings):
    """SentencePiece's BPE with byte fallback, in the form that Llama 2 and Mistral were saved."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("\n", "removed"), pre_tokenizers.Metaspace()]
    )
    _train(trained)
    learnt = json.loads(trained.to_str())["model"]
    controls = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    tokens = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    model = tokenizers.models.BPE(
        {text: index for index, text in enumerate(tokens)},
        [tuple(pair) for pair in learnt["merges"]],
        unk_token="<unk>",
        fuse_unk=True,
        byte_fallback=True,
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(controls)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="LlamaTokenizer",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=MISTRAL_TEMPLATE,
        **settings,
    )
    edit_json(folder / "config.json", model_type=model_type)
    return folder
