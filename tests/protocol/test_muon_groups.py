"""`muon_groups` gives Muon the hidden linear maps of other libraries' models, and nothing else."""

import re

import pytest
import torch
from torch import nn

import fusedopt
from tests.support.environment import imported

#: No hidden layer has an axis of one of these lengths, so a matrix with one is a table or a head.
WORDS, LABELS = 1009, 7

ENCODERS = """Albert Bert BigBird ConvBert Deberta DebertaV2 DistilBert Electra Ernie FNet IBert
    Longformer MegatronBert MobileBert ModernBert MPNet RoFormer Roberta"""
TEXT_MODELS = f"{ENCODERS} Bloom Falcon GPT2 GPTNeoX Llama Mistral Mixtral Qwen3"
#: The families of models to try, by the end of their classes' names.
FAMILIES = {
    "Model": TEXT_MODELS,
    "ForQuestionAnswering": f"{TEXT_MODELS} Bart T5",
    "ForSequenceClassification": f"{TEXT_MODELS} XLM XLNet",
    "ForTokenClassification": TEXT_MODELS,
    "ForMaskedLM": ENCODERS,
    "ForCausalLM": "Bloom Gemma2 GptOss Llama Mamba Mamba2 OPT",
    "ForImageClassification": "Beit ConvNext ResNet Swin ViT",
    "ForConditionalGeneration": "T5",
    "ForCTC": "Wav2Vec2",
    "ForNextSentencePrediction": "Bert",
    "ForPreTraining": "Bert",
    "LMHeadModel": "GPT2 OpenAIGPT",
}
CLASSES = [family + task for task, families in FAMILIES.items() for family in families.split()]


def pretrained(name):
    """A model of transformers with two layers, and with no memory for its weights."""
    kind = getattr(imported("transformers"), name)
    config = kind.config_class()
    sizes = dict(vocab_size=WORDS, num_labels=LABELS, num_hidden_layers=2, pad_token_id=0)
    if name.endswith("QuestionAnswering"):
        del sizes["num_labels"]
    for key, value in sizes.items():
        if hasattr(config, key):
            setattr(config, key, value)
    with torch.device("meta"):
        return kind(config)


def taking_muon(model, key="use_muon"):
    groups = fusedopt.muon_groups(model, 0.1)
    listed = [name for group in groups for name, _ in group["params"]]
    assert sorted(listed) == sorted(n for n, p in model.named_parameters() if p.requires_grad)
    return {name for g in groups if g["use_muon"] and g.get(key) for name, _ in g["params"]}


@pytest.mark.parametrize("class_name", CLASSES)
def test_transformers_tables_and_heads_take_adamw_and_its_layers_take_muon(class_name):
    model = pretrained(class_name)
    muon = taking_muon(model)
    matrices = {name: p for name, p in model.named_parameters() if p.ndim == 2}
    # Some heads have two outputs whatever the number of labels is, such as a span's two ends.
    outer = {name for name, p in matrices.items() if {WORDS, LABELS, 2} & set(p.shape)}
    assert outer
    assert not outer & muon
    layers = nn.Linear, nn.Conv2d, imported("transformers").pytorch_utils.Conv1D
    hidden = {
        f"{name}.weight"
        for name, module in model.named_modules()
        if (isinstance(module, layers) or type(module).__name__ == "QuantLinear")
        and re.search(r"\.\d+\.", name)
    }
    assert hidden
    assert hidden <= muon


@pytest.mark.parametrize(
    ("class_name", "pattern"),
    [
        ("MambaForCausalLM", "A_log"),
        ("JambaForCausalLM", "A_log"),
        ("Wav2Vec2ForPreTraining", "codevectors"),
        ("WavLMForXVector", "objective"),
        ("PerceiverForSequenceClassification", "latents|final_layer"),
        ("ReformerModel", "position_embeddings"),
        ("LevitModel", "attention_biases"),
        ("YolosForObjectDetection", r"class_labels_classifier|bbox_predictor\.layers\.2"),
        ("ViTForMaskedImageModeling", "decoder"),
        ("ViTMAEForPreTraining", "decoder_pred"),
    ],
)
def test_less_common_tables_and_heads_take_adamw(class_name, pattern):
    model = pretrained(class_name)
    named = {n for n, p in model.named_parameters() if p.ndim > 1 and re.search(pattern, n)}
    assert named
    assert not named & taking_muon(model)


@pytest.mark.parametrize(
    ("class_name", "pattern"),
    [
        ("GPT2LMHeadModel", r"\.c_(attn|fc|proj)\.weight$"),
        ("GptOssForCausalLM", r"experts\.(gate_up|down)_proj$"),
        ("Llama4ForCausalLM", r"experts\.(gate_up|down)_proj$"),
    ],
)
def test_transposed_weights_have_their_own_group(class_name, pattern):
    model = pretrained(class_name)
    expected = {name for name, _ in model.named_parameters() if re.search(pattern, name)}
    assert expected
    assert taking_muon(model, "transposed") == expected


@pytest.mark.parametrize("class_name", ["MixtralForCausalLM", "Wav2Vec2ForCTC"])
def test_other_experts_and_real_convolutions_are_not_transposed(class_name):
    assert not taking_muon(pretrained(class_name), "transposed")


def test_a_head_of_ones_own_beside_a_backbone():
    backbone = pretrained("BertModel")
    model = nn.ModuleDict(dict(out=nn.Linear(768, 768), bert=backbone))
    assert taking_muon(model) == {f"bert.{name}" for name in taking_muon(backbone)}
    assert "pooler.dense.weight" in taking_muon(backbone)


def test_adapters_take_muon_and_the_head_under_peft_does_not():
    peft = imported("peft")
    config = peft.LoraConfig(task_type="QUESTION_ANS", target_modules=["query"])
    model = peft.get_peft_model(pretrained("BertForQuestionAnswering"), config)
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    assert any("qa_outputs" in name for name in trained)
    assert taking_muon(model) == {name for name in trained if "lora_" in name}


def holding(class_name="Part", **members):
    """A module that derives from no layer of torch. A tuple stands for a parameter's shape."""
    module = type(class_name, (nn.Module,), {})()
    for name, member in members.items():
        is_shape = isinstance(member, tuple)
        setattr(module, name, nn.Parameter(torch.ones(member)) if is_shape else member)
    return module


def blocks():
    return nn.Sequential(holding(fc=nn.Linear(4, 4)))


@pytest.mark.parametrize(
    "table",
    [
        dict(words=holding("VocabParallelEmbedding", weight=(9, 4))),
        dict(words=holding(weight=(9, 4), num_embeddings=9)),
        dict(word_embeddings=holding(weight=(9, 4))),
        dict(wte=nn.utils.parametrizations.weight_norm(holding(weight=(9, 4)))),
    ],
    ids=["by-class", "by-attribute", "by-name", "parametrised"],
)
def test_a_word_table_like_megatrons(table):
    layers = nn.Sequential(holding("RowParallelLinear", weight=(4, 4)))
    last = holding("ColumnParallelLinear", weight=(9, 4))
    assert taking_muon(holding(**table, layers=layers, last=last)) == {"layers.0.weight"}


def test_bare_parameters():
    maps = dict(w1=(4, 4), experts=(2, 4, 4), latent_proj=(4, 4), logit_mixer=(4, 4))
    tables = dict(A_log=(4, 4), D=(2, 4), attention_biases=(2, 9), height_rel=(9, 4), q=(1, 3, 4))
    assert taking_muon(holding(**maps, **tables)) == maps.keys()


# The models below are built as timm's are. timm itself cannot be imported without torchvision.


def test_a_patch_embedding_is_a_linear_map():
    model = holding(patch_embed=holding("PatchEmbed", proj=nn.Conv2d(3, 4, 2)), pos_embed=(1, 9, 4))
    assert taking_muon(model) == {"patch_embed.proj.weight"}


@pytest.mark.parametrize("count", [1, 2])
def test_get_classifier_finds_heads_of_any_name_and_class(count):
    ends = {f"end{i}": nn.Conv2d(4, 9, 1) for i in range(count)}
    model = holding(blocks=blocks(), **ends)
    model.get_classifier = lambda: tuple(ends.values()) if count > 1 else model.end0
    assert taking_muon(model) == {"blocks.0.fc.weight"}


@pytest.mark.parametrize("head", [nn.Identity(), holding(norm=nn.LayerNorm(4), fc=nn.Identity())])
def test_a_backbone_whose_classifier_was_removed(head):
    backbone = holding(blocks=blocks(), head=head)
    assert taking_muon(backbone) == {"blocks.0.fc.weight"}
    model = holding(out=nn.Linear(4, 9), backbone=backbone)
    assert taking_muon(model) == {"backbone.blocks.0.fc.weight"}


def test_several_heads():
    heads = nn.ModuleDict(dict(colour=nn.Linear(4, 3), shape=nn.Linear(4, 5)))
    model = holding(heads=heads, audio_lm_head=nn.Linear(4, 9), blocks=blocks())
    assert taking_muon(model) == {"blocks.0.fc.weight"}
