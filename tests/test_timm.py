"""timm's models. benchmarks/timm_models.py compares the published ones with timm itself."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import fewstep
from fewstep.resizing import Resize


def saved(folder, architecture, weights, **more):
    stated = {
        "input_size": [3, 32, 32],
        "interpolation": "bicubic",
        "crop_pct": 0.9,
        "mean": [0.5] * 3,
        "std": [0.5] * 3,
    }
    (folder / "config.json").write_text(json.dumps({"architecture": architecture, "pretrained_cfg": stated, **more}))
    save_file({name: each.contiguous() for name, each in weights.items()}, folder / "model.safetensors")
    return folder


def test_a_resnet_gives_the_features_of_the_built_in_one(tmp_path):
    net, x = fewstep.models.ResNet18(3, None, image_size=32, width=4).eval(), torch.rand(2, 3, 32, 32)
    for tensor in net.state_dict().values():
        tensor += 0.1 * torch.rand_like(tensor) if tensor.is_floating_point() else 0
    model = fewstep.models.pretrained(saved(tmp_path, "resnet18", net.body.state_dict()), image_size=32)
    assert_close(model(x), 8 * F.normalize(net(2 * x - 1)), atol=1e-4, rtol=1e-4)
    assert model.resize == Resize("bicubic", shortest_edge=35)


def test_a_vit_gives_the_features_of_pytorchs_transformer(tmp_path):
    block = nn.TransformerEncoderLayer(128, 2, 40, 0, "gelu", 1e-6, batch_first=True, norm_first=True)
    patches, token, positions = nn.Conv2d(3, 128, 16, 16), torch.randn(1, 1, 128), torch.randn(1, 5, 128)
    weights = {"cls_token": token, "pos_embed": positions, "norm.weight": torch.rand(128), "norm.bias": torch.rand(128)}
    weights |= patches.state_dict(prefix="patch_embed.proj.")
    for name, tensor in block.state_dict().items():
        tensor += 0.1 * torch.randn_like(tensor)
        for old, new in {"self_attn.in_proj_": "attn.qkv.", "self_attn.out_": "attn.", "linear": "mlp.fc"}.items():
            name = name.replace(old, new)
        weights[f"blocks.0.{name}"] = tensor
    x = torch.rand(2, 3, 32, 32)
    states = block(torch.cat([token.expand(2, 1, -1), patches(2 * x - 1).flatten(2).mT], 1) + positions)
    expected = F.layer_norm(states[:, 0], (128,), weights["norm.weight"], weights["norm.bias"], 1e-6)
    model = fewstep.models.pretrained(saved(tmp_path, "vit_tiny_patch16_224", weights), image_size=32)
    assert_close(model(x), 8 * F.normalize(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "more"),
    [("convnext_tiny", {}), ("resnet50d", {}), ("vit_base_patch16_224", {"global_pool": "avg"})],
)
def test_other_architectures_are_refused(architecture, more, tmp_path):
    with pytest.raises(fewstep.FewstepError, match="not supported in this form"):
        fewstep.adapt(saved(tmp_path, architecture, {"a": torch.ones(1)}, **more), [torch.rand(3, 8, 8)] * 2, [0, 1])
