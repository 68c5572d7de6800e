"""Models of four families, each with a batch. Without CUDA, they are small stand-ins."""

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Batch = tuple[torch.Tensor, torch.Tensor]

_CLASSES = 1024


class Gpt(nn.Module):
    def __init__(self, width: int, depth: int, vocabulary: int) -> None:
        super().__init__()
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options)
            for _ in range(depth)
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device=x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


class Lstm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_CLASSES, width)
        self.body = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, _CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.embedding(tokens))[0])


def cnn(batch_size: int = 256) -> tuple[nn.Module, Batch]:
    """ResNet-50."""
    if DEVICE == "cuda":
        from torchvision.models import resnet50

        with torch.device(DEVICE):
            model, side = resnet50(num_classes=_CLASSES), 224
    else:
        stem = nn.Conv2d(3, 16, 3, stride=2), nn.ReLU(), nn.Flatten()
        body = (nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(8))
        model, side = nn.Sequential(*stem, *body, nn.Linear(256, _CLASSES)), 9
    images, labels = _images(batch_size, side)
    layout = {"memory_format": torch.channels_last}
    return model.to(**layout), (images.to(**layout), labels)


def vit(batch_size: int = 192) -> tuple[nn.Module, Batch]:
    """ViT-B."""
    if DEVICE == "cpu":
        return cnn()
    from torchvision.models import vit_b_16

    with torch.device(DEVICE):
        return vit_b_16(num_classes=_CLASSES), _images(batch_size, 224)


def gpt(batch_size: int = 32, depth: int = 12) -> tuple[nn.Module, Batch]:
    if DEVICE == "cpu":
        return Gpt(64, 2, _CLASSES), _tokens(8, 64)
    with torch.device(DEVICE):
        return Gpt(768, depth, 16_384), _tokens(batch_size, 1024)


def lstm() -> tuple[nn.Module, Batch]:
    if DEVICE == "cpu":
        return Lstm(64), _tokens(16, 32)
    with torch.device(DEVICE):
        return Lstm(2048), _tokens(1024, 48)


def _images(count: int, side: int) -> Batch:
    images = torch.randn(count, 3, side, side, device=DEVICE)
    return images, torch.randint(_CLASSES, (count,), device=DEVICE)


def _tokens(count: int, length: int) -> Batch:
    tokens = torch.randint(_CLASSES, (count, length), device=DEVICE)
    return tokens, tokens.roll(-1, 1)
