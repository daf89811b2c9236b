"""CLIP with deep text and vision prompts."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import normalize

from sota_fast.encoders.catalog import find_model
from sota_fast.encoders.names import DEFAULT_TEMPLATE, write_prompts
from sota_fast.encoders.networks import OpenClipEncoder, has_causal_text
from sota_fast.encoders.pretrained import load_vlm
from sota_fast.errors import InputError
from sota_fast.prompt.files import SavedPrompts
from sota_fast.prompt.packing import PackedTexts, pack_texts
from sota_fast.prompt.recipe import context_of
from sota_fast.prompt.towers import run_tower
from sota_fast.tensors import plain_arithmetic
from sota_fast.transport import checks

INITIAL_SPREAD = 0.02
FINGERPRINT_VALUES = 128  # from each of two weight matrices
FINGERPRINT_TOLERANCE = 5e-3  # relative; the same weights in bfloat16 lie within 4e-3


class Classes(NamedTuple):
    """What `PromptedCLIP.prepare` works out once for a list of class names."""

    texts: PackedTexts
    frozen_text: Tensor  # [K, D], at unit length


class Outputs(NamedTuple):
    """In float32 at least. The features have unit length, and stand in the order that the losses take them."""

    logits: Tensor  # [B, K]
    image: Tensor  # [B, D]
    frozen_image: Tensor | None  # [B, D]
    text: Tensor  # [K, D]
    frozen_text: Tensor  # [K, D]


class PromptedCLIP(nn.Module):
    """Only `text_prompts` and `vision_prompts` learn. `clip` is frozen in place, and also serves the frozen pass.

    Args:
        clip, tokenizer: an open_clip model with a vision transformer, and its tokenizer.
        depth: how many blocks of each tower get prompts. With 0 the model is plain CLIP.
        template: the words before {} become the text prompts, and are their first value in the first block.
        vision_tokens: prompts in each block of the vision tower.
        name: the model's name, which saved prompts carry.
        generator: on the CPU, for the prompts' random start.
    """

    transform: Callable[..., Tensor]  # CLIP's preprocessing of a PIL image; set by `from_pretrained`
    context: Tensor

    def __init__(
        self,
        clip: Any,
        tokenizer: Callable[[list[str]], Tensor],
        depth: int = 12,
        template: str = DEFAULT_TEMPLATE,
        vision_tokens: int = 4,
        *,
        name: str = "an unnamed model",
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        if obstacle := _obstacle(clip):
            raise InputError(f"{name} cannot be prompted: {obstacle}. Use a CLIP ViT, such as clip-vit-b16.")
        depth = checks.count(depth, "depth", least=0)
        self.clip, self.tokenizer, self.template, self.name = (
            clip.requires_grad_(False).eval(),
            tokenizer,
            template,
            name,
        )
        device, words = clip.logit_scale.device, tokenizer([context_of(template)])[0]
        if not 1 < words.argmax() < len(words) - 3:
            raise InputError(f"the template {template!r} must have words before {{}}, and leave room for the name")
        self.register_buffer("context", words[1 : words.argmax()].to(device), persistent=False)

        def noise(tower: Any, tokens: int) -> Tensor:
            shape = min(depth, tower.layers), tokens, tower.width
            return (torch.randn(shape, generator=generator, device="cpu") * INITIAL_SPREAD).to(device)

        text = noise(clip.transformer, len(self.context))
        text[:1] = clip.token_embedding(self.context)
        self.text_prompts = nn.Parameter(text)
        vision = noise(clip.visual.transformer, checks.count(vision_tokens, "vision_tokens", least=0))
        self.vision_prompts = nn.Parameter(vision)

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str], device: torch.device | str = "cpu", progress: bool = False, **options: Any
    ) -> Self:
        """From a model's name, with the constructor's `options`, or from a file that `save` wrote."""
        saved = SavedPrompts.read(Path(source)) if SavedPrompts.is_meant_by(source) else None
        base = saved.base_model() if saved else find_model(str(source))
        encoder = load_vlm(base, torch.device(device), progress)
        if type(encoder) is not OpenClipEncoder:
            raise InputError(
                f"{base.name} cannot be prompted: it is not an open_clip model. Use one, such as clip-vit-b16."
            )
        model = cls(encoder.network, encoder.tokenizer, **options, name=base.name)
        model.transform = encoder.transform
        return model.load(source) if saved else model

    def prepare(self, names: Sequence[str]) -> Classes:
        """Tokenise the class names and take their frozen features. Call it once the model is on its device."""
        if isinstance(names, str) or not len(names):
            raise InputError(f"pass a list of one or more class names, not {names!r}")
        texts = self._pack([prompt for (prompt,) in write_prompts(names, [self.template])])
        with torch.no_grad():
            return Classes(texts, _unit(self._encode_text(texts, frozen=True)))

    def forward(self, pixels: Tensor, classes: Classes, with_frozen: bool = True) -> Outputs:
        """For preprocessed images [B, 3, H, W]. `with_frozen=False` saves the frozen image pass."""
        patches = self._embed(pixels)
        image = _unit(self._encode_image(patches, frozen=False))
        text = _unit(self._encode_text(classes.texts, frozen=False))
        frozen_image = _unit(self._encode_image(patches.detach(), frozen=True)) if with_frozen else None
        with plain_arithmetic(image.device, with_autograd=torch.is_grad_enabled()):
            logits = (image * self.clip.logit_scale.to(image.dtype).exp()) @ text.T
        return Outputs(logits, image, frozen_image, text, classes.frozen_text)

    def encode_image(self, pixels: Tensor, frozen: bool = False) -> Tensor:
        """[B, 3, H, W] -> [B, D], not scaled to unit length."""
        return self._encode_image(self._embed(pixels), frozen)

    def encode_text(self, texts: Sequence[str], frozen: bool = False) -> Tensor:
        """K texts that start as the template does -> [K, D], not scaled to unit length."""
        return self._encode_text(self._pack(texts), frozen)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.clip.eval()
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the prompts alone. An earlier file is replaced only once the new one is whole."""
        arrays = (
            x.detach().float().cpu().numpy() for x in (self.text_prompts, self.vision_prompts, self._fingerprint())
        )
        SavedPrompts(Path(path), self.name, self.template, *arrays).write()

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Take over a file's prompts, with their depth and template. Make the optimiser afterwards."""
        saved, ours = SavedPrompts.read(Path(path)), self._fingerprint().float().cpu()
        text, vision, theirs = map(torch.from_numpy, (saved.text, saved.vision, saved.fingerprint))
        if ours.shape != theirs.shape or not (ours - theirs).norm() <= FINGERPRINT_TOLERANCE * ours.norm():
            raise InputError(
                f"{path} was tuned for {saved.model}, and the weights of {self.name} differ. Load it on its own model."
            )
        shaped = PromptedCLIP(
            self.clip,
            self.tokenizer,
            max(len(text), len(vision)),
            saved.template,
            vision.shape[1],
            generator=torch.Generator(),
        )
        if (text.shape, vision.shape) != (shaped.text_prompts.shape, shaped.vision_prompts.shape):
            raise InputError(f"{path} is damaged: its prompts do not fit {saved.model}. Save them again.")
        self.template, self.context = saved.template, shaped.context
        self.text_prompts, self.vision_prompts = (nn.Parameter(x.to(self.context.device)) for x in (text, vision))
        return self

    def _fingerprint(self) -> Tensor:
        """A few weights. Models of one shape differ in them, and a change of precision hardly does."""
        towers = self.clip.visual.transformer, self.clip.transformer
        return torch.cat([tower.resblocks[-1].mlp.c_fc.weight.flatten()[:FINGERPRINT_VALUES] for tower in towers])

    def _pack(self, texts: Sequence[str]) -> PackedTexts:
        tokens, size = self.tokenizer(list(texts)), len(self.context)
        if (strays := (tokens[:, 1 : 1 + size] != self.context.cpu()).any(1)).any():
            raise InputError(
                f"{texts[int(strays.nonzero()[0])]!r} does not start with {context_of(self.template)!r}, "
                "the words that the prompts replace"
            )
        return pack_texts(tokens, size, self.context.device)

    def _embed(self, pixels: Tensor) -> Tensor:
        """The class token and the patches [B, N, W], as the first block takes them."""
        visual = self.clip.visual
        patches = visual.conv1(pixels.to(visual.conv1.weight.dtype)).flatten(2).mT
        tokens = torch.cat([visual.class_embedding.to(patches.dtype).expand(len(patches), 1, -1), patches], 1)
        return visual.ln_pre(tokens + visual.positional_embedding.to(visual.conv1.weight.dtype))

    def _encode_image(self, tokens: Tensor, frozen: bool) -> Tensor:
        visual = self.clip.visual
        prompts = self.vision_prompts[: 0 if frozen else None]
        if len(prompts):
            prompts = torch.cat([visual.ln_pre(prompts[:1].to(tokens.dtype)), prompts[1:]])
        return visual.ln_post(run_tower(visual.transformer.resblocks, tokens, prompts, 1)[:, 0]) @ visual.proj

    def _encode_text(self, texts: PackedTexts, frozen: bool) -> Tensor:
        clip, positions = self.clip, self.clip.positional_embedding
        prompts = (
            clip.token_embedding(self.context)[None] if frozen or not len(self.text_prompts) else self.text_prompts
        )
        prompts = torch.cat([prompts[:1] + positions[1 : 1 + len(self.context)], prompts[1:]])
        tokens = (clip.token_embedding(texts.tokens) + positions[texts.positions]).to(clip.transformer.get_cast_dtype())
        ends = run_tower(clip.transformer.resblocks, tokens, prompts, texts.outputs, texts.mask)
        ends, projection = clip.ln_final(ends.flatten(0, 1).index_select(0, texts.ends)), clip.text_projection
        return (
            ends if projection is None else projection(ends) if isinstance(projection, nn.Linear) else ends @ projection
        )


def _unit(features: Tensor) -> Tensor:
    return normalize(features.to(torch.promote_types(features.dtype, torch.float32)))


def _obstacle(clip: Any) -> str | None:
    """Why the towers of this file would not compute what `clip` does, if they would not."""
    visual = getattr(clip, "visual", clip)
    if not isinstance(visual, VisionTransformer):
        return f"its image tower is a {type(visual).__name__}, not open_clip's own vision transformer"
    if visual.attn_pool is not None or visual.pool_type != "tok":
        return "its image feature is not the class token's"
    if not has_causal_text(clip):
        return "its text tower is not CLIP's causal transformer"
    blocks = *visual.transformer.resblocks, *clip.transformer.resblocks
    if any(type(block) is not ResidualAttentionBlock for block in blocks):
        return "its transformer blocks are not CLIP's"
    return None
