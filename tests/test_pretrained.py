"""Real weights from the Hugging Face Hub, with every kernel emulated."""

import copy
from collections import OrderedDict

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

import warpsmith as ws
from warpsmith.ops.conv.portable.layout import Implicit, ProductConfig

pytestmark = [pytest.mark.heavy, pytest.mark.slow]


@torch.no_grad()
def test_gpt2_gives_the_same_logits_and_greedy_text(launches):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    options = {"do_sample": False, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**prompt, max_new_tokens=2, **options)

    ws.accelerate(model, force=True)
    with ws.emulate():
        found = model.generate(**prompt, max_new_tokens=2, **options)
    passes, layers = 2, 12
    assert launches["gemm_portable"] == passes * (4 * layers + 1)
    assert launches["finish_rows"] == passes * (2 * layers + 1)  # the norms
    assert launches["attention_split"] == passes * layers
    assert launches["map_elements"] == passes * layers + 2 * layers  # the activations, and filling the empty cache
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-5, atol=1e-3)
    assert tokenizer.decode(found.sequences[0]) == tokenizer.decode(expected.sequences[0])


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.act = nn.ReLU(inplace=True)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut * (stride > 1))

    def forward(self, x):
        return self.act(self.bn2(self.conv2(self.act(self.bn1(self.conv1(x))))) + self.downsample(x))


def resnet18():
    """With timm's names. timm itself needs a torchvision that matches PyTorch's build."""
    layers = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64))
    layers |= {"act1": nn.ReLU(inplace=True), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for i, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{i}"] = nn.Sequential(Block(max(64, width // 2), width), Block(width, width))
    model = nn.Sequential(layers | {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(512, 1000)})
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


@torch.no_grad()
def test_resnet18_gives_the_same_logits(launches, monkeypatch):
    wide = ProductConfig(16, 256, 128, 2, 4)  # fewer tiles to interpret
    monkeypatch.setattr(Implicit, "_first_choice", lambda *_: wide)
    model, image = resnet18(), torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    ws.accelerate(ours := copy.deepcopy(model), force=True)
    with ws.emulate(), torch.backends.cudnn.flags(allow_tf32=False):
        torch.testing.assert_close(ours(image), model(image), rtol=1e-4, atol=1e-4)
    assert (launches["conv_implicit"], launches["gemm_portable"]) == (17, 4)  # 1 x 1 convolutions are products
