"""The CPU half: the checkpoint's chat template and processor."""
