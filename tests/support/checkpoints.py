"""Tiny seeded checkpoints, saved by the real libraries so that their files have the true layout."""

import io
import json
import random
import string
import warnings

import sentencepiece
import tokenizers
import torch
import transformers

T5_SMALL, FLAN_SMALL, FLAN_BASE = "google-t5/t5-small", "google/flan-t5-small", "google/flan-t5-base"
MINILM, MPNET = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"

WORDS = (  # noqa: SIM905
    "the a of and in was by river council harvest engine museum winter treaty railway 1887 province measured "
    "northern electricity composer population, founded later several between university. Hello world cat sat"
).split()
# heads * d_kv is not d_model, on purpose.
SIZES = {"vocab_size": 384, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 3}
GATED = SIZES | {"feed_forward_proj": "gated-gelu"}


def prose(num_words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=num_words))


def train_spiece(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(prose(12, seed) for seed in range(200)),
        model_writer=model,
        **{"vocab_size": 64, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1} | options,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "spiece.model").write_bytes(model.getvalue())


def seeded(model_class, config, seed=0):
    """Bias tables and norms are far from their initial values, or leaving them out would go unnoticed."""
    torch.manual_seed(seed)
    model = model_class(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "relative_attention_bias" in name:
            weight.normal_(std=2.0)
        elif name.endswith(".bias"):
            weight.normal_(std=0.3)
        elif "norm" in name.lower():
            weight.uniform_(0.5, 1.5)
    return model


def save_t5(folder, seed=0, model_class=transformers.T5ForConditionalGeneration, **config):
    train_spiece(folder)
    transformers.T5Tokenizer.from_pretrained(folder).save_pretrained(folder)
    config = transformers.T5Config(**SIZES | {"decoder_start_token_id": 0} | config)
    seeded(model_class, config, seed).save_pretrained(folder)
    return folder


def save_mt5(folder):
    """16-bit, with only spiece.model."""
    train_spiece(folder)
    seeded(transformers.MT5ForConditionalGeneration, transformers.MT5Config(**GATED)).bfloat16().save_pretrained(folder)
    return folder


def save_umt5(folder):
    """In shards, with byte fallback and its own unknown id."""
    train_spiece(folder, vocab_size=320, byte_fallback=True, bos_id=2, unk_id=3)
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "spiece.model"))
    scored = [(pieces.id_to_piece(id_), pieces.get_score(id_)) for id_ in range(len(pieces))]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, 3, byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    backend.enable_truncation(5)  # as some published files have it
    special = {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "<pad>"}
    transformers.TokenizersBackend(tokenizer_object=backend, **special).save_pretrained(folder)
    config = transformers.UMT5Config(**GATED, num_decoder_layers=3)
    seeded(transformers.UMT5ForConditionalGeneration, config).save_pretrained(folder, max_shard_size="20KB")
    return folder


def save_byt5(folder):
    transformers.ByT5Tokenizer().save_pretrained(folder)
    seeded(
        transformers.T5ForConditionalGeneration, transformers.T5Config(**GATED, num_decoder_layers=1)
    ).save_pretrained(folder)
    return folder


def save_codet5(folder):
    """RoBERTa's tokenizer, as vocab.json and merges.txt."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>", "<unk>", "<mask>"]
    bpe.train_from_iterator([prose(500)], vocab_size=350, special_tokens=special, show_progress=False)
    seeded(transformers.T5ForConditionalGeneration, transformers.T5Config(**SIZES)).save_pretrained(folder)
    bpe.save_model(str(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "RobertaTokenizer"}))
    return folder


def save_prot_t5(folder):
    """Only an encoder, in a 16-bit .bin, with a BPE spiece.model and other bucket sizes."""
    train_spiece(folder, model_type="bpe")
    config = transformers.T5Config(**SIZES, relative_attention_num_buckets=16, relative_attention_max_distance=40)
    config.save_pretrained(folder)
    torch.save(seeded(transformers.T5EncoderModel, config).half().state_dict(), folder / "pytorch_model.bin")
    return folder


def save_bert(folder, model_class=transformers.BertModel, **config):
    """Each of WORDS is one token, and other words are spelled out."""
    characters = string.ascii_lowercase + string.digits + string.punctuation
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters]
    pieces += [f"##{character}" for character in characters]
    pieces += [word.lower().strip(",.") for word in WORDS]
    vocabulary = {piece: id_ for id_, piece in enumerate(dict.fromkeys(pieces))}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=128).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": len(vocabulary), "max_position_embeddings": 128, "initializer_range": 0.2}
    seeded(model_class, transformers.BertConfig(**sizes | config)).save_pretrained(folder)
    return folder


def save_cross_encoder(folder, **config):
    """A BERT with a one-label head, which sentence-transformers' CrossEncoder loads."""
    return save_bert(folder, transformers.BertForSequenceClassification, **{"num_labels": 1} | config)


def save_marian(folder, **config):
    """As in the published ones, the vocabulary joins two SentencePiece models, lacks a piece, and ends in <pad>."""
    pieces = ["</s>", "<unk>", ">>de<<"]
    for name, size in (("source.spm", 64), ("target.spm", 40)):
        train_spiece(folder, vocab_size=size, pad_id=-1, eos_id=1, unk_id=0)
        model = sentencepiece.SentencePieceProcessor(str((folder / "spiece.model").rename(folder / name)))
        pieces += [piece for piece in map(model.id_to_piece, range(len(model))) if piece != "▁museum"]
    vocabulary = {piece: id_ for id_, piece in enumerate(dict.fromkeys([*pieces, "ß", "<pad>"]))}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    with warnings.catch_warnings(action="ignore"):  # it recommends a package that changes no id
        files = [str(folder / name) for name in ("source.spm", "target.spm", "vocab.json")]
        transformers.MarianTokenizer(*files).save_pretrained(folder)
    pad = vocabulary["<pad>"]
    ids = {"vocab_size": pad + 1, "pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": 0}
    config = transformers.MarianConfig(**ids, forced_eos_token_id=None, **config)
    model = seeded(transformers.MarianMTModel, config)
    model.final_logits_bias.normal_()[0, pad] = 5  # it would be predicted, were it not banned
    model.generation_config.bad_words_ids = [[pad]]
    model.save_pretrained(folder)
    return folder
