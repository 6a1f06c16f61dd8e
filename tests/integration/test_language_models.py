"""PEFT, transformers' pipelines and sentence-transformers, with a jitted model."""

import pytest
import torch
from libraries import SIZES, WORDS, same_as_eager, tiny_llama, tiny_tokenizer

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
SENTENCES = ["the cat sat", "a dog ran under the tree", "the cat slept and then the dog barked", "a mat"]


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))


@pytest.mark.parametrize("jitted", ["the wrapper", "the base model"])
def test_peft_trains_generates_and_disables_its_adapter(jitted, tmp_path):
    def job(model):
        model = model if jitted == "the wrapper" else with_lora(model)
        optimizer, ids = torch.optim.SGD(model.parameters(), lr=0.5), torch.tensor([[2, 4, 6, 8]])
        losses = []
        for _ in range(3):
            losses.append(model(input_ids=ids, labels=ids).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad(), model.disable_adapter():
            without = model(input_ids=ids).logits
        with torch.no_grad():
            adapted = model(input_ids=ids).logits
        assert not torch.allclose(adapted, without)
        model.save_pretrained(tmp_path)
        return losses, without, adapted, peft.load_peft_weights(tmp_path, "cpu")

    same_as_eager(job, with_lora(tiny_llama()) if jitted == "the wrapper" else tiny_llama())


def test_peft_generates_with_compiled_code():
    def job(model):
        return model.generate(input_ids=torch.tensor([[2, 4, 6]]), max_new_tokens=6, do_sample=True)

    same_as_eager(job, with_lora(tiny_llama()).eval())


def test_pipeline():
    def job(model):
        generate = transformers.pipeline("text-generation", model, tokenizer=tiny_tokenizer(), device="cpu")
        answers = generate(SENTENCES[:2], max_new_tokens=5, return_tensors=True)
        return [answer[0]["generated_token_ids"] for answer in answers]

    same_as_eager(job, tiny_llama().eval())


def test_sentence_transformers(tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **SIZES)).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)

    def job(model):
        vectors = [model.encode(SENTENCES[i : i + 2], convert_to_tensor=True) for i in (0, 1, 2, 0)]
        model.save(str(tmp_path / "saved"))
        return vectors, sentence_transformers.SentenceTransformer(str(tmp_path / "saved")).encode(SENTENCES)

    same_as_eager(job, sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu"))
