"""How prompts are tuned. The defaults are the Prompt-OT paper's."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from sota_fast.encoders.names import DEFAULT_TEMPLATE
from sota_fast.errors import InputError

SETTINGS = {"base-to-novel": {"epochs": 30, "depth": 12}, "all": {"epochs": 2, "depth": 3}}
LOSSES = ("joint", "separate", "pointwise", "none")
PRECISIONS = ("mixed", "float32")
MOMENTUM, WEIGHT_DECAY = 0.9, 5e-4
WARM_UP_SHARE = 0.02  # of the learning rate, in the first epoch: 1e-4 at the paper's 0.005


@dataclass(frozen=True)
class Recipe:
    epochs: int
    depth: int
    setting: str = "base-to-novel"
    shots: int = 16
    loss: str = "joint"
    loss_weight: float = 10.0
    learning_rate: float = 0.005
    batch_size: int = 4
    template: str = DEFAULT_TEMPLATE

    @classmethod
    def of(cls, setting: str = "base-to-novel", **choices: object) -> "Recipe":
        """A choice of None takes the setting's default."""
        check_choice(setting, "setting", tuple(SETTINGS))
        given = SETTINGS[setting] | {name: value for name, value in choices.items() if value is not None}
        return cls(setting=setting, **given)  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        check_choice(self.loss, "loss", LOSSES)
        context_of(self.template)
        for name in "epochs", "depth", "shots", "batch_size":
            if not isinstance(value := getattr(self, name), Integral) or int(value) < 1:
                raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")
            object.__setattr__(self, name, int(value))
        for name in "loss_weight", "learning_rate":
            if not isinstance(value := getattr(self, name), Real) or not 0 < float(value) < math.inf:
                raise InputError(f"{name} must be a positive number, not {value!r}")
            object.__setattr__(self, name, float(value))

    def rate(self, epoch: int) -> float:
        """One epoch of warm-up, then a cosine that is stopped three quarters of the way."""
        if epoch == 0:
            return self.learning_rate * WARM_UP_SHARE
        return self.learning_rate * (1 + math.cos(math.pi * (epoch - 1) / math.ceil(4 * self.epochs / 3))) / 2


def check_choice(value: object, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def context_of(template: str) -> str:
    """The words before the class name."""
    context, slot, _ = template.partition("{}")
    if not slot or not context.strip() or not context[-1].isspace():
        raise InputError(f"the template {template!r} needs words, a space and then {{}}, as in {DEFAULT_TEMPLATE!r}")
    return context.strip()
