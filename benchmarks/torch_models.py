"""The training steps that the benchmarks time. Some need torchvision, and the language models transformers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Loss = Callable[[], Tensor]


class UNet(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(4)]
        self.down = nn.ModuleList(map(self.block, [3, *widths], widths))
        self.up = nn.ModuleList(self.block(3 * each, each) for each in reversed(widths[:-1]))
        self.head = nn.Conv2d(width, classes, 1)

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        layers = [
            (nn.Conv2d(each, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()) for each in (inputs, outputs)
        ]
        return nn.Sequential(*layers[0], *layers[1])

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([skips.pop(), F.interpolate(x, scale_factor=2, mode="bilinear")], 1))
        return self.head(x)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        narrow = [normed(inputs, width, 1), nn.ReLU(True), normed(width, width, 3, stride), nn.ReLU(True)]
        self.branch = nn.Sequential(*narrow, normed(width, 4 * width, 1))
        self.shortcut = nn.Identity() if inputs == 4 * width else normed(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


def resnet50() -> nn.Module:
    """The same layers as torchvision's, which does not load beside every build of torch."""
    layers, inputs = [normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        layers += [Bottleneck(inputs, width, stride), *(Bottleneck(4 * width, width, 1) for _ in range(blocks - 1))]
        inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def _classifier(model: nn.Module, device: str, small: bool) -> tuple[nn.Module, Loss]:
    model = model.to(device)
    batch, side = (2, 64) if small else (64, 224)
    images, labels = torch.randn(batch, 3, side, side, device=device), torch.randint(1000, (batch,), device=device)
    return model, lambda: F.cross_entropy(model(images), labels)


def _segmenter(model: nn.Module, side: int, device: str, small: bool) -> tuple[nn.Module, Loss]:
    batch, side = (2, 32) if small else (8, side)
    images, labels = torch.randn(batch, 3, side, side), torch.randint(21, (batch, side, side))
    model, images, labels = model.to(device), images.to(device), labels.to(device)

    def loss() -> Tensor:
        scores = model(images)
        return F.cross_entropy(scores["out"] if isinstance(scores, dict) else scores, labels)

    return model, loss


def _vgg(device: str, small: bool) -> tuple[nn.Module, Loss]:
    import torchvision

    return _classifier(torchvision.models.get_model("vgg16"), device, small)


def _deeplab(device: str, small: bool) -> tuple[nn.Module, Loss]:
    import torchvision

    return _segmenter(torchvision.models.get_model("deeplabv3_resnet50", weights_backbone=None), 513, device, small)


def _mask_rcnn(device: str, small: bool) -> tuple[nn.Module, Loss]:
    import torchvision

    batch, side, proposals = (1, 64, 16) if small else (2, 800, 512)
    options = {"weights_backbone": None, "min_size": side, "num_classes": 3, "box_batch_size_per_image": proposals}
    model = torchvision.models.get_model("maskrcnn_resnet50_fpn", **options).to(device)
    corners = torch.rand(batch, 4, 2) * side / 2
    boxes, masks = torch.cat([corners, corners + side / 3], 2), (torch.rand(4, side, side) < 0.5).byte()
    images, labels = [torch.rand(3, side, side).to(device) for _ in boxes], torch.tensor([1, 2, 1, 2])
    targets = [{"boxes": each.to(device), "labels": labels.to(device), "masks": masks.to(device)} for each in boxes]
    return model, lambda: sum(model(images, targets).values())


def _language_model(kind: str, device: str, small: bool, **shape: int) -> tuple[nn.Module, Loss]:
    import transformers

    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1 if small else 12, **shape)
    model: Any = transformers.AutoModelForCausalLM.from_config(config).to(device)
    tokens = torch.randint(config.vocab_size, (1, 16) if small else (8, 512)).to(device)
    return model, lambda: model(tokens, labels=tokens).loss


def _mlp(device: str, small: bool) -> tuple[nn.Module, Loss]:
    """Its kernels are so short that launching them takes most of a step."""
    model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.ReLU()))).to(device)
    inputs, targets = torch.randn(2, 32, 64, device=device)
    return model, lambda: F.mse_loss(model(inputs), targets)


# These reach kernels that vary on a GPU. The MLP does not.
MODELS: dict[str, Callable[[str, bool], tuple[nn.Module, Loss]]] = {
    "ResNet-50": lambda device, small: _classifier(resnet50(), device, small),
    "VGG-16": _vgg,
    "DeepLabV3": _deeplab,
    "Mask R-CNN": _mask_rcnn,
    "GPT-2": partial(_language_model, "gpt2"),
    "Llama": partial(_language_model, "llama", hidden_size=512, intermediate_size=1408, num_attention_heads=8),
    "U-Net": lambda device, small: _segmenter(UNet(8 if small else 64, 21), 256, device, small),
}


def trainer(name: str, device: str, small: bool, compiled: bool = False) -> tuple[nn.Module, Callable[[], None]]:
    """A seeded model, and a function that takes one step. On a GPU that is in bfloat16."""
    torch.manual_seed(0)
    model, loss = {**MODELS, "MLP": _mlp}[name](device, small)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-3, momentum=0.9)
    forward = torch.compile(loss) if compiled else loss

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            total = forward()
        total.backward()
        optimizer.step()

    return model, step
