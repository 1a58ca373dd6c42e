"""Tiny tokenizers in the forms that checkpoints have them. Each lists `<extra>` only in its settings."""

import io
import json

import sentencepiece
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

CORPUS = ["the river ran past the old mill, where the miller's boat isn't. [INST] two spaces [/INST]"] * 20
LLAMA_2 = (
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{{ bos_token + '[INST] ' + m.content.strip() + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content + ' ' + eos_token }}{% endif %}{% endfor %}"
)
ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def amend(folder, **settings):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def _finish(folder, kind, size, **settings):
    extra = {str(size): {"content": "<extra>", "special": False, "normalized": False}}
    amend(
        folder, tokenizer_class=kind, added_tokens_decoder=extra, chat_template=LLAMA_2, **ROLES, **settings
    )


def sentencepiece_model(folder, kind="LlamaTokenizer", name="tokenizer.model"):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / name).write_bytes(model.getvalue())
    _finish(folder, kind, 330, add_bos_token=True, legacy=False)


def llama_2(folder):
    """Its tokenizer.json puts a space before every stretch of text, which transformers undoes."""
    sentencepiece_model(folder)
    saved = json.loads(transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
    saved["added_tokens"] = [it for it in saved["added_tokens"] if it["content"] != "<extra>"]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(saved | {"pre_tokenizer": None}))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer.model").unlink()


def written_in_python(folder):
    sentencepiece_model(folder, "GPTSw3Tokenizer", "spiece.model")
    amend(folder, pad_token="<unk>")


def vocabulary_and_merges(folder):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), list(ROLES.values())
    trainer = trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, special_tokens=special)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.model.save(str(folder))
    _finish(folder, "GPT2Tokenizer", tokenizer.get_vocab_size())


def tidying_spaces(folder):
    words = [
        *ROLES.values(),
        *["the", "river", "ran", "past", "mill", "boat", "isn", "n", "t", "s", "##s", "'", ",", ".", "?"],
    ]
    tokenizer = tokenizers.Tokenizer(
        models.WordPiece({it: i for i, it in enumerate(words)}, unk_token="<unk>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece(cleanup=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    _finish(folder, "PreTrainedTokenizerFast", len(words), clean_up_tokenization_spaces=True)


WRITERS = {
    write.__name__: write
    for write in (llama_2, sentencepiece_model, written_in_python, vocabulary_and_merges, tidying_spaces)
}
