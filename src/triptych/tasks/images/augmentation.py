"""Random changes to a batch of training images. Each image gets its own draw."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2

from triptych.tasks.images.config import Augmentation
from triptych.tasks.images.pixels import ImageFormat, open_original, to_pixels


def crop_originals(originals: Iterable[bytes], image: ImageFormat, least_area: float) -> Tensor:
    """Crops a random part from each image file, and gives uint8 (batch, channels, size, size)."""
    interpolation = v2.InterpolationMode("bilinear" if image.resize.startswith("bilinear") else "bicubic")
    crop = v2.RandomResizedCrop(image.size, scale=(least_area, 1.0), interpolation=interpolation)
    return torch.from_numpy(np.stack([to_pixels(crop(open_original(file, image.channels))) for file in originals]))


def augment(pixels: Tensor, targets: Tensor, image: ImageFormat, options: Augmentation) -> tuple[Tensor, Tensor]:
    """Augments and normalises uint8 images. With mixup or CutMix, the (batch, classes) targets are mixed too."""
    if options.crop_scale < 1:
        pixels = _each(v2.RandomResizedCrop(image.size, scale=(options.crop_scale, 1.0)), pixels)
    if options.crop_padding:
        pixels = _shift(pixels, options.crop_padding)
    if options.flip and not options.alternate_flips:
        pixels = mirror(pixels, torch.rand(len(pixels)) < 0.5)
    if options.randaugment:
        pixels = _each(v2.RandAugment(magnitude=options.randaugment), pixels)
    images = image.normalise(pixels)
    if options.erasing:
        images = _each(v2.RandomErasing(options.erasing), images)
    mixers = [mix(alpha=alpha) for mix, alpha in ((v2.MixUp, options.mixup), (v2.CutMix, options.cutmix)) if alpha]
    return v2.RandomChoice(mixers)(images, targets) if mixers else (images, targets)


def mirror(images: Tensor, chosen: Tensor) -> Tensor:
    return torch.where(chosen[:, None, None, None], images.flip(-1), images)


def _each(transform: v2.Transform, images: Tensor) -> Tensor:
    # Given a whole batch, torchvision draws once for all of it.
    return torch.stack([transform(image) for image in images])


def _shift(pixels: Tensor, padding: int) -> Tensor:
    """Pads with black, and crops each image back to its size at a random place."""
    count, size = len(pixels), pixels.shape[-1]
    crops = F.pad(pixels, [padding] * 4).unfold(2, size, 1).unfold(3, size, 1)
    top, left = torch.randint(2 * padding + 1, (2, count))
    return crops[torch.arange(count), :, top, left]
