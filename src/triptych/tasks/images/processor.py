"""A published image processor, read and written."""

from typing import Any, cast

import torch

from triptych.errors import require
from triptych.pretrained.published import PROCESSOR_FILE, Draft, Published
from triptych.tasks.images.pixels import ImageFormat, Resize

_FILTERS = {2: "bilinear", 3: "bicubic"}
_LUMA = (0.299, 0.587, 0.114)
_PATCHES = "embedding.patches.weight"


def read_processor(model: Published) -> ImageFormat:
    processor, size = model.read(PROCESSOR_FILE), model.config["image_size"]
    require(processor, f"{model.name} has no {PROCESSOR_FILE}: save its image processor there too.")
    resample, channels = processor.get("resample", 2), model.config.get("num_channels", 3)
    require(resample in _FILTERS, f"{model.name}: its resample {resample} is neither bilinear (2) nor bicubic (3).")
    require(channels in (1, 3), f"{model.name}: its num_channels is {channels}, and images are read with 1 or 3.")
    resize, share, given = _FILTERS[resample], None, processor.get("size")
    crop = processor.get("do_center_crop") and _side(processor.get("crop_size"))
    # Only DINOv2 fits its positions to an image of another size.
    takes_any_size = model.config["model_type"] == "dinov2"
    if (
        crop
        and isinstance(given, dict)
        and (given.get("shortest_edge") or 0) >= crop
        and (takes_any_size or crop == size)
    ):
        size, share, resize = crop, crop / given["shortest_edge"], f"{resize}_then_crop"
    else:
        size = _side(given) or size if takes_any_size else size
        square = size if isinstance(given, int) else {"height": size, "width": size}
        model.require_options({"size": square, "do_center_crop": False}, PROCESSOR_FILE)
    model.require_options({"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255}, PROCESSOR_FILE)

    def by_channel(option: str, unchanged: float) -> tuple[float, ...]:
        value = processor.get(option, 0.5) if processor.get("do_normalize", True) else unchanged
        return tuple(value) if isinstance(value, list) else (value,) * channels

    mean, deviation = by_channel("image_mean", 0.0), by_channel("image_std", 1.0)
    return ImageFormat(size, mean, deviation, cast(Resize, resize), center_crop=share)


def _side(size: Any) -> int | None:
    """Returns the side of an image processor's size, or None if that is not a square."""
    if isinstance(size, dict):
        return size.get("height") if size.get("height") == size.get("width") else None
    return size


def write_processor(draft: Draft) -> None:
    image = draft.description.image
    require(not image.value_range, "transformers cannot scale images of over 8 bits, as data.fit_value_range does.")
    require(
        not image.center_crop or image.resize.endswith("_then_crop"),
        "transformers would cut another square from an image than this model's data.center_crop does.",
    )
    draft.caveats.append(
        "transformers drops transparency and clips values of over 8 bits, where Triptych lays an image on white and "
        "scales them: give it such images as plain RGB."
    )
    if image.resize == "quick":
        draft.caveats.append("Triptych decodes a large JPEG at a fraction of its size, so its results differ a little.")
    repeats = 3 // image.channels
    if image.channels == 1 and _PATCHES in draft.weights:  # A pipeline reads every image in colour.
        draft.weights[_PATCHES] = draft.weights[_PATCHES] * torch.tensor(_LUMA)[:, None, None]
        draft.caveats.append("The export turns colour into grey without rounding, so its results differ a little.")
    square = {"height": image.size, "width": image.size}
    draft.files[PROCESSOR_FILE] = {
        "image_processor_type": "BitImageProcessor" if image.center_crop else "ViTImageProcessor",
        "do_convert_rgb": True,
        "size": {"shortest_edge": round(image.size / image.center_crop)} if image.center_crop else square,
        "resample": 2 if image.resize.startswith("bilinear") else 3,
        **({"do_center_crop": True, "crop_size": square} if image.center_crop else {}),
        "image_mean": image.mean * repeats,
        "image_std": image.deviation * repeats,
    }
