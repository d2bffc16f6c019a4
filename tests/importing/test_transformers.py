"""Models of `transformers`, unedited, under `torch.compile`."""

import headrace as hr
import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.thorough

SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "GPT2LMHeadModel": SMALL | {"bos_token_id": 1, "eos_token_id": 1},
    "LlamaForCausalLM": SMALL | {"num_key_value_heads": 2},
    "BertForMaskedLM": SMALL,
    "ViTForImageClassification": SMALL | {"image_size": 16, "patch_size": 4},
}


def compiled_share(before):
    graphs = [each for each in hr.torch_graphs() if not any(each is old for old in before)]
    return sum(each.compiled for each in graphs) / sum(each.operations for each in graphs)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients(name):
    torch.compiler.reset()
    torch.manual_seed(0)
    kind, ids = getattr(transformers, name), torch.randint(50, (2, 10))
    model, before = kind(kind.config_class(**MODELS[name])).eval(), hr.torch_graphs()
    inputs = {"input_ids": ids, "labels": ids, "attention_mask": (torch.arange(10) < torch.tensor([[7], [10]])).long()}
    if "Image" in name:
        inputs = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}

    def outcome(function):
        output = function(**inputs)
        return output.logits, torch.autograd.grad(output.loss, [*model.parameters()])

    torch.testing.assert_close(outcome(torch.compile(model, backend="headrace")), outcome(model), rtol=1e-4, atol=1e-5)
    assert compiled_share(before) >= 0.95


def test_a_real_model_gives_the_same_next_token():
    name, before = "HuggingFaceTB/SmolLM2-135M-Instruct", hr.torch_graphs()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as failure:
        pytest.skip(f"cannot download it: {failure}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    torch.compiler.reset()
    with torch.no_grad():
        ours, theirs = (each(**inputs).logits[0, -1] for each in (torch.compile(model, backend="headrace"), model))
    assert tokenizer.decode(ours.argmax()) == tokenizer.decode(theirs.argmax()) == " Paris"
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    assert compiled_share(before) >= 0.95
