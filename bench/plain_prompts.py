"""Prompt-OT the plain way, on open_clip's own blocks: 77 tokens a class, every token through every block, and POT.

It is the twin that `PromptedCLIP` is tested and timed against.
"""

import torch
from torch.nn.functional import cross_entropy, normalize


def plain_text(clip, tokens, prompts):
    slots = 1 + prompts.shape[1]
    x = clip.token_embedding(tokens)
    for i, block in enumerate(clip.transformer.resblocks):
        if i < len(prompts):
            x = torch.cat([x[:, :1], prompts[i].to(x.dtype).expand(len(x), -1, -1), x[:, slots:]], 1)
        x = block(x + clip.positional_embedding if i == 0 else x, attn_mask=clip.attn_mask)
    return clip.ln_final(x)[torch.arange(len(x)), tokens.argmax(1)] @ clip.text_projection


def plain_image(clip, pixels, prompts):
    visual = clip.visual
    x = visual.conv1(pixels).flatten(2).mT
    x = torch.cat([visual.class_embedding.expand(len(x), 1, -1), x], 1) + visual.positional_embedding
    own = x.shape[1]
    for i, block in enumerate(visual.transformer.resblocks):
        if i < len(prompts):
            x = torch.cat([x[:, :own], prompts[i].to(x.dtype).expand(len(x), -1, -1)], 1)
        x = block(visual.ln_pre(x) if i == 0 else x)
    return visual.ln_post(x[:, 0]) @ visual.proj


def plain_joint_loss(image, frozen_image, text, frozen_text, labels):
    import ot

    cost = torch.cdist(torch.cat([image, text[labels]], 1), torch.cat([frozen_image, frozen_text[labels]], 1)) ** 2 / 2
    weights = ot.unif(len(cost))
    return (torch.from_numpy(ot.emd(weights, weights, cost.detach().cpu().numpy())).to(cost) * cost).sum()


class PlainTrainer:
    """Careful where that is easy: the weights are frozen, and the frozen text features are taken once."""

    def __init__(self, model, names, precision):
        self.clip, self.precision = model.clip, precision
        self.tokens = model.tokenizer([model.template.format(name) for name in names]).to(model.context.device)
        self.prompts = [x.detach().clone().requires_grad_() for x in (model.text_prompts, model.vision_prompts)]
        self.optimiser = torch.optim.SGD(self.prompts, 1e-4, momentum=0.9, weight_decay=5e-4)
        with torch.no_grad(), precision():
            self.frozen_text = normalize(self.clip.encode_text(self.tokens).float())

    def step(self, pixels, labels):
        with self.precision():
            text = normalize(plain_text(self.clip, self.tokens, self.prompts[0]).float())
            image = normalize(plain_image(self.clip, pixels, self.prompts[1]).float())
            frozen_image = normalize(self.clip.encode_image(pixels).float())
        loss = cross_entropy(self.clip.logit_scale.exp() * image @ text.T, labels)
        loss = loss + 10 * plain_joint_loss(image, frozen_image, text, self.frozen_text, labels)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.detach()
