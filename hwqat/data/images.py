"""Images as data sets give them, and the model's processor, which makes its inputs of them."""

import base64
import io
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

import yaml
from PIL import Image, ImageOps
from torch import Tensor

from hwqat.data.messages import BadRow
from hwqat.data.samples import IGNORE, Pictures, Sample
from hwqat.data.templates import image_text
from hwqat.errors import UserError, is_machine_failure, suggestion

ImageFile = Path | bytes


def image_file(value: Any, folders: Sequence[Path]) -> ImageFile:
    """Resolve a path, bytes or a data URL, bare or in an object. A relative path is sought in `folders`."""
    if isinstance(value, dict):
        inner = next(filter(None, map(value.get, ("bytes", "path", "image", "image_url", "url"))), None)
        return image_file(inner, folders)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value.strip():
        raise BadRow(f"an image should be a path, a data URL or bytes, but is {str(value)[:40]}")
    if value.startswith(("http://", "https://")):
        raise BadRow(f"hwqat downloads no image. Save {value[:200]} to a file, and give its path")
    try:
        if value.startswith("data:"):
            return base64.b64decode(value.partition(",")[2])
        path = Path(unquote(urlparse(value).path) if value.startswith("file://") else value).expanduser()
        if found := next(filter(Path.is_file, (folder / path for folder in folders)), None):
            return found.resolve()
    except (ValueError, OSError) as error:
        raise BadRow(f"the image {value[:60]} is neither a path nor a data URL") from error
    where = "" if path.is_absolute() else f" in {' or '.join(str(one.resolve()) for one in folders)}"
    raise BadRow(f"there is no image {value[:200]}{where}")


@dataclass(frozen=True, eq=False)
class ImageProcessing:
    processor: Any
    options: dict[str, Any]
    placeholder: str
    """What the chat template writes for an image, and the processor expands."""

    @classmethod
    def of(cls, processor: Any, tokenizer: Any, entries: Sequence[str]) -> "ImageProcessing":
        """Set up the processing with `entries`, which are KEY=VALUE for the image processor."""
        known = processor.image_processor.valid_kwargs.__annotations__
        options = {}
        for key, _, value in (entry.partition("=") for entry in entries):
            if key not in known:
                hint = suggestion(key, known)
                raise UserError(f"image_options: the model's processor has no {key}. {hint}")
            try:
                options[key] = yaml.safe_load(value)
            except yaml.YAMLError as error:
                raise UserError(f"image_options: {key}={value} is not valid YAML.") from error
        return cls(processor, options, image_text(tokenizer) or getattr(processor, "image_token", "<image>"))

    def expanded(self, sample: Sample, text: str, files: Sequence[ImageFile]) -> Sample:
        """Return `sample`, the tokens of `text`, with each image's tokens in place of its placeholder."""
        checksum = zlib.crc32(b"".join(one if isinstance(one, bytes) else one.read_bytes() for one in files))
        ids = self._process([text], [files])["input_ids"][0].tolist()
        plain, learnt, _ = sample.table.tolist()
        labels, spans = [IGNORE] * len(ids), SequenceMatcher(None, plain, ids, autojunk=False).get_opcodes()
        for kind, start, end, first, last in spans:
            if kind == "equal":
                labels[first:last] = learnt[start:end]
        if spans[-1][0] == "delete":  # the token that a turn was ended with
            ids, labels = ids + plain[spans[-1][1] :], labels + learnt[spans[-1][1] :]
        own = {*self.processor.tokenizer(self.placeholder, add_special_tokens=False)["input_ids"]}
        own &= self.processor.tokenizer.added_tokens_decoder.keys()
        labels = [IGNORE if label in own else label for label in labels]
        changed = [last for kind, *_, last in spans if kind in ("insert", "replace")]
        end = max([0, *changed, *(place + 1 for place, token in enumerate(ids) if token in own)])
        return Sample(Sample.of(ids, labels).table, (Pictures(text, tuple(files), checksum, end, self),))

    def inputs(self, rows: Sequence[Sample], length: int) -> dict[str, Tensor]:
        """Return what the model takes beside the ids of those rows, padded or cut to that length."""
        numbers = [number for number, row in enumerate(rows) if row.pictures]
        pictures = [rows[number].pictures[0] for number in numbers]
        made = self._process([one.text for one in pictures], [one.files for one in pictures])
        shape, found = made.pop("input_ids").shape, {}
        made.pop("attention_mask", None)
        for key, x in made.items():
            if isinstance(x, Tensor) and x.shape[:2] == shape:  # it has something for each token
                found[key] = x.new_zeros(len(rows), length, *x.shape[2:])
                found[key][numbers, : min(length, shape[1])] = x[:, :length]
            elif isinstance(x, Tensor) and key != "labels":
                found[key] = x
        return found

    def _process(self, texts: list[str], files: Sequence[Sequence[ImageFile]]) -> dict[str, Any]:
        images = [[_opened(file) for file in own] for own in files]
        words = {"add_special_tokens": False, "padding": True, "padding_side": "right"}
        try:
            options = {"images_kwargs": dict(self.options), "text_kwargs": words, "return_tensors": "pt"}
            return dict(self.processor(text=texts, images=images, **options))
        except Exception as error:  # each processor has checks of its own
            if is_machine_failure(error):
                raise
            raise BadRow(f"the model's processor refuses it: {' '.join(str(error).split())[:300]}") from error


def _opened(file: ImageFile) -> Image.Image:
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = "its image" if isinstance(file, bytes) else f"the image {file}"
        raise BadRow(f"{name} cannot be read: {str(error).partition(' <')[0]}") from error
