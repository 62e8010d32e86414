"""Pan and scan against transformers' Gemma 3."""

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import Gemma3ImageProcessor

from stages.media.pan_and_scan import PanAndScanOptions, crop_boxes

GEMMA = Gemma3ImageProcessor()


def gemma_boxes(width, height, options):
    """Crops an image whose pixels hold their own coordinates, and reads the boxes off the crops."""
    grids = torch.arange(width).expand(1, 1, height, width), torch.arange(height)[:, None].expand(1, 1, height, width)
    arguments = options.min_crop_size, options.max_num_crops, options.min_ratio_to_activate
    xs, ys = ([crop[0, 0] for crop in GEMMA.pan_and_scan_batched(grid, *arguments)] for grid in grids)
    return [
        (int(x[0, 0]), int(y[0, 0]), int(x[-1, -1]) + 1, int(y[-1, -1]) + 1)
        for x, y in zip(xs, ys, strict=True)
        if x.numel()  # on a few pixels, Gemma's last crop can be empty, and its processor then fails
    ]


@settings(max_examples=1500)
@given(
    width=st.integers(1, 6000),
    height=st.integers(1, 6000),
    min_crop_size=st.integers(1, 600),
    max_num_crops=st.integers(1, 12),
    ratio=st.floats(1, 4),
)
@example(600, 500, 256, 4, 1.2)
@example(1250, 500, 256, 4, 1.2)
@example(511, 256, 256, 4, 1.2)
@example(690, 15420, 256, 4, 1.2)
@example(5, 1, 1, 4, 1.2)
def test_crop_boxes_are_gemmas(width, height, min_crop_size, max_num_crops, ratio):
    options = PanAndScanOptions(min_crop_size=min_crop_size, max_num_crops=max_num_crops, min_ratio_to_activate=ratio)
    assert crop_boxes(width, height, options) == gemma_boxes(width, height, options)
