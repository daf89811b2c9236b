"""From image files and prompts to features. `catalog`, `folder` and `images` load without torch."""
