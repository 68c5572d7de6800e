"""Small models, each of which can be built with one fault that keeps the GPU busy for longer.

A line that a finding should name ends with a comment that holds its cause.
"""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width, heads, *, by_hand, causal):
        super().__init__()
        self.heads, self.by_hand, self.causal = heads, by_hand, causal
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def attend(self, q, k, v):
        if not self.by_hand:
            return functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        scores = q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5
        if self.causal:
            future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
            scores = scores.masked_fill(future, float("-inf"))
        weights = scores.softmax(-1)  # unfused_attention
        return weights @ v

    def forward(self, x):
        qkv = self.qkv(self.norm1(x))  # fp32
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        hidden = self.up(self.norm2(x))  # fp32
        return x + self.down(functional.gelu(hidden))  # fp32


class Gpt(nn.Module):
    def __init__(self, fault, depth):
        super().__init__()
        self.words = 50_257 if fault == "unaligned" else 50_304
        by_hand = fault == "unfused_attention"
        self.embed = nn.Embedding(self.words, 768)
        blocks = (Block(768, 12, by_hand=by_hand, causal=True) for _ in range(depth))
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Linear(768, self.words, bias=False)

    def forward(self, tokens):
        x = self.blocks(self.embed(tokens))
        return self.head(x).flatten(0, 1)  # unaligned fp32

    def batch(self, size):
        tokens = torch.randint(self.words, (size, 1024))
        return tokens, tokens.flatten()


class Vit(nn.Module):
    def __init__(self, fault, depth):
        super().__init__()
        by_hand = fault == "unfused_attention"
        self.patches = nn.Linear(768, 512)
        blocks = (Block(512, 8, by_hand=by_hand, causal=False) for _ in range(depth))
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Linear(512, 10)

    def forward(self, patches):
        return self.head(self.blocks(self.patches(patches))[:, 0])

    def batch(self, size):
        return torch.randn(8 * size, 577, 768), torch.randint(10, (8 * size,))


class Mlp(nn.Module):
    def __init__(self, fault, depth):
        super().__init__()
        hidden = 2730 if fault == "unaligned" else 2752  # 8/3 of the width, as in SwiGLU
        self.ups = nn.ParameterList(torch.randn(1024, hidden) / 32 for _ in range(depth))
        self.downs = nn.ParameterList(torch.randn(hidden, 1024) / 64 for _ in range(depth))

    def forward(self, x):
        for up, down in zip(self.ups, self.downs, strict=True):
            hidden = x @ up  # unaligned fp32
            x = hidden.relu() @ down  # unaligned fp32
        return x

    def batch(self, size):
        return torch.randn(4096 * size, 1024), torch.randint(1024, (4096 * size,))


class Bottleneck(nn.Module):
    def __init__(self, width, groups):
        super().__init__()
        inner = width // 2
        self.layers = nn.Sequential(
            *(nn.Conv2d(width, inner, 1, bias=False), nn.BatchNorm2d(inner), nn.ReLU()),
            nn.Conv2d(inner, inner, 3, padding=1, groups=groups, bias=False),
            *(nn.BatchNorm2d(inner), nn.ReLU()),
            *(nn.Conv2d(inner, width, 1, bias=False), nn.BatchNorm2d(width)),
        )

    def forward(self, x):
        return (x + self.layers(x)).relu()  # memory_layout


class ResNet(nn.Module):
    def __init__(self, fault, depth):
        super().__init__()
        self.stem = nn.Conv2d(3, 256, 4, stride=4)
        self.stages = nn.Sequential(
            *(Bottleneck(256, 1) for _ in range(depth // 2)),
            nn.Conv2d(256, 512, 2, stride=2),
            *(Bottleneck(512, 32) for _ in range(depth // 2)),
        )
        self.head = nn.Linear(512, 1000)

    def forward(self, images):
        return self.head(self.stages(self.stem(images)).mean((2, 3)))

    def batch(self, size):
        return torch.randn(16 * size, 3, 224, 224), torch.randint(1000, (16 * size,))


class Segmenter(nn.Module):
    """Convolutions with no normalization between them."""

    def __init__(self, fault, depth):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 16, 1)
        self.convs = nn.ModuleList(nn.Conv2d(64, 64, 3, padding=1) for _ in range(2 * depth))

    def forward(self, images):
        x = self.first(images)
        for conv in self.convs:
            x = conv(x).relu()  # memory_layout
        return self.last(x)

    def batch(self, size):
        return torch.randn(4 * size, 3, 256, 256), torch.randint(16, (4 * size, 256, 256))


class Torchvision(nn.Module):
    def __init__(self, name):
        from torchvision.models import get_model

        super().__init__()
        self.net = get_model(name)

    def forward(self, images):
        return self.net(images)  # memory_layout tf32

    def batch(self, size):
        return torch.randn(16 * size, 3, 224, 224), torch.randint(1000, (16 * size,))


class HuggingFace(nn.Module):
    def __init__(self, kind, fault, depth, **sizes):
        from transformers import AutoConfig, AutoModelForCausalLM

        super().__init__()
        self.words = 32_001 if fault == "unaligned" else 32_064
        config = AutoConfig.for_model(kind, vocab_size=self.words, num_hidden_layers=depth, **sizes)
        attention = "eager" if fault == "unfused_attention" else "sdpa"
        self.net = AutoModelForCausalLM.from_config(config, attn_implementation=attention)

    def forward(self, tokens):
        # With use_cache=False, transformers would sync to look for packed sequences.
        outputs = self.net(tokens)  # fp32 unaligned unfused_attention
        return outputs.logits.flatten(0, 1)

    def batch(self, size):
        tokens = torch.randint(self.words, (2 * size, 1024))
        return tokens, tokens.flatten()


class Ranker(Mlp):
    """Its fault is one that no rule knows: it sorts where it needs only the largest."""

    def __init__(self, fault, depth):
        super().__init__(fault, depth)
        self.sorts = fault == "operator"

    def forward(self, x):
        scores = super().forward(x).float()
        if self.sorts:
            return scores - scores.detach().repeat(4, 1).flatten().sort().values[-1]  # operator
        return scores - scores.detach().max()


LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
MODELS = {
    "gpt": Gpt,
    "vit": Vit,
    "mlp": Mlp,
    "resnet": ResNet,
    "segmenter": Segmenter,
    "ranker": Ranker,
    "resnext50": lambda fault, depth: Torchvision("resnext50_32x4d"),
    "mobilenet": lambda fault, depth: Torchvision("mobilenet_v2"),
    "gpt2": lambda fault, depth: HuggingFace("gpt2", fault, depth),
    "llama": lambda fault, depth: HuggingFace("llama", fault, depth, **LLAMA),
}
FAULTS = {
    "gpt": ["fp32", "unfused_attention", "unaligned"],
    "vit": ["fp32", "unfused_attention"],
    "mlp": ["fp32", "unaligned"],
    "resnet": ["memory_layout"],
    "segmenter": ["memory_layout"],
    "ranker": ["operator"],
    "resnext50": ["memory_layout", "tf32"],
    "mobilenet": ["memory_layout"],
    "gpt2": ["fp32", "unfused_attention", "unaligned"],
    "llama": ["fp32", "unfused_attention", "unaligned"],
}
