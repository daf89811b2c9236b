"""From images and prompts to features. `catalog`, `datasets`, `folder`, `images` and `names` load without torch."""
