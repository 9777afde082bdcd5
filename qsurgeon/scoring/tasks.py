"""What a model is for, as a recipe's `task` says it."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from qsurgeon.errors import suggestion

DecoderName = Literal["yolox", "yolov5", "yolov8", "nanodet", "xyxy", "nms"]
DECODER_NAMES: tuple[str, ...] = get_args(DecoderName)


def _describe(value: Any) -> Any:
    return f"<{getattr(value, '__name__', type(value).__name__)}>" if callable(value) else value


# Only Python can give a function: a recipe file never names code to run.
Function = SkipJsonSchema[Callable[..., Any]]
Described = PlainSerializer(_describe, when_used="json")


class TaskSpec(BaseModel):
    """What the outputs mean, and so which metric scores them."""

    # Outputs and classes are often named by numbers, which YAML does not read as text.
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    kind: Literal["detection", "pose", "classification", "segmentation"] | None = Field(
        default=None, description="Scored by box mAP, keypoint AP, top-1 or mIoU."
    )
    decoder: Annotated[DecoderName | Function | None, Described] = Field(
        default=None, description="How the outputs become boxes; for detection and pose."
    )
    outputs: tuple[str, ...] | None = Field(
        default=None, min_length=1, description="The outputs to decode, in order; by default all."
    )
    classes: PositiveInt | Annotated[tuple[str, ...], Field(min_length=1)] | Literal["ids"] | None = Field(
        default=None,
        description="The model's classes: their names in the labels, in the model's order; or their number; "
        "or `ids` if the model gives COCO category ids.",
    )
    keypoints: PositiveInt | None = Field(
        default=None, description="How many (x, y, visibility) triples follow the scores; 17 for pose."
    )
    sigmas: tuple[PositiveFloat, ...] | None = Field(
        default=None, description="Each keypoint's tolerance; by default COCO's for 17, else 1 / keypoints."
    )
    normalized: bool = Field(default=False, description="Whether coordinates are in 0..1, not in pixels.")
    iou: float | None = Field(
        default=None, gt=0, le=1, description="The NMS threshold; 0.65 with labels and 0.5 for agreement."
    )
    metric: Annotated[SkipJsonSchema[Callable[..., float] | None], Described] = None
    """`metric(outputs, float_outputs, position)`: one sample's score in 0..100. The mean is reported."""

    @field_validator("decoder", mode="before")
    @classmethod
    def _known_decoder(cls, value: Any) -> Any:
        if value is None or callable(value) or value in DECODER_NAMES:
            return value
        hint = suggestion(str(value), DECODER_NAMES)
        raise ValueError(f"'{value}' is not one of {', '.join(DECODER_NAMES)}.{hint}")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        boxes = self.kind in ("detection", "pose")
        if (self.kind is None) == (self.metric is None):
            raise ValueError("give `kind` or, from Python, a `metric` function, but not both")
        if boxes and self.decoder is None:
            raise ValueError(f"{self.kind} needs a `decoder`: one of {', '.join(DECODER_NAMES)}")
        if not boxes and isinstance(self.decoder, str):
            raise ValueError(f"the decoder '{self.decoder}' gives boxes; remove it, or set kind: detection")
        if self.sigmas and len(self.sigmas) != self.keypoint_count:
            raise ValueError(f"there are {len(self.sigmas)} sigmas for {self.keypoint_count} keypoints")
        return self

    @property
    def keypoint_count(self) -> int:
        return self.keypoints or (17 if self.kind == "pose" else 0)

    @property
    def class_count(self) -> int | None:
        if isinstance(self.classes, tuple):
            return len(self.classes)
        return self.classes if isinstance(self.classes, int) else None
