"""Every key of a config, with its type, limit, default and roles. docs/configuration.md has a row for each.

To add a key, add its line here and its row there. Stored runs and sweeps that lack it get its default.
"""

import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Self, TypeAlias

from ml_collections import ConfigDict

from vcc_jax.configuration.groups import NOT_A_KEY, OTHER_GROUPS, OtherKeys, fields_below, keys_of, read_group
from vcc_jax.configuration.keys import Nested, to_nested
from vcc_jax.configuration.limits import (
    BELOW_ONE,
    FLAG,
    POSITIVE,
    TEXT,
    BelowOne,
    Count,
    Flag,
    Labels,
    Limit,
    Names,
    NotNegative,
    Number,
    OptionalCount,
    Positive,
    Share,
    Size,
    name_or_function,
    number,
    one_of,
    to_labels,
    whole,
)
from vcc_jax.errors import UserError, suggest

MAX_FOLDS = 1000
MARKER_COLUMN = "marker"  # It says which cases have the planted marker.


class Role(enum.Flag):
    """What a key means to a run's identity, to packs and to sweeps. A group's roles hold for all of its keys.

    No role is the safe default: such a key is taken to change both the batches and the results.
    """

    INCIDENTAL = enum.auto()  # It changes names, logs or the use of memory, but not what is learned.
    REPEAT = enum.auto()  # Runs that differ only in such keys are repeats of one method.
    LENGTH = enum.auto()  # A run may be launched again with a higher value.
    MODEL = enum.auto()  # It describes the model, the loss or the validation, and leaves the batches alone.
    UPDATE = enum.auto()  # It changes how a step updates the weights, and leaves the loaded batches alone.
    NOT_TUNABLE = enum.auto()  # A sweep that chose its value would pick a lucky seed or an easy task.
    PREDICTION = enum.auto()  # It may be overridden when a trained run is opened.


# The metadata of fields.
_INCIDENTAL = {"role": Role.INCIDENTAL}
_REPEAT = {"role": Role.REPEAT | Role.NOT_TUNABLE}
_LENGTH = {"role": Role.LENGTH | Role.UPDATE}
_MODEL = {"role": Role.MODEL}
_UPDATE = {"role": Role.UPDATE}
_NOT_TUNABLE = {"role": Role.NOT_TUNABLE}
_PREDICTION = {"role": Role.PREDICTION}


def _to_loggers(loggers: object) -> tuple[object, ...]:
    if isinstance(loggers, str | None):
        return to_labels(loggers)
    return loggers if type(loggers) is tuple else (loggers,)


_MERGES = Limit(
    'like {"ill": [1, 2]}',
    lambda merges: not merges or isinstance(merges, dict),
    lambda merges: {name: to_labels(labels) for name, labels in (merges or {}).items()},
)
_SEED = Limit("a whole number", lambda seed: isinstance(seed, int))
_SIGMA = number(
    "a fraction of the longer side, such as 0.0244 for 25 pixels of 1,024", lambda sigma: 0 < sigma <= 1
)
_CUTOFF = number("a number above 0, up to 100", lambda sigmas: 0 < sigmas <= 100)
_FRACTION = number("a number above 0, up to 1", lambda fraction: 0 < fraction <= 1)
_MARKER = number(
    "the share of cases in which it follows the label, such as 0.95", lambda share: 0 <= share <= 1
)
_LABEL_COLUMN = Limit(
    "a column's name, or several",
    lambda names: names not in (None, "", ()),
    lambda names: ",".join(map(str, names)) if isinstance(names, tuple) else str(names),
)
_OPERATING_POINT = Limit(
    "youden, most_probable, or a share between 0 and 1 as in sensitivity:0.9 and specificity:0.9",
    lambda rule: bool(
        re.fullmatch(r"youden|most_probable|(sensitivity|specificity):0?\.0*[1-9]\d*", str(rule))
    ),
)
_LOGGERS = Limit("a list of loggers", lambda loggers: True, _to_loggers)
_OPTIMIZER = name_or_function("that makes an Optax transformation, such as optax.adam")

# What `DataConfig.of` takes.
DataSource: TypeAlias = "DataConfig | ConfigDict | Mapping[str, object] | None"


@dataclass(frozen=True)
class DataConfig:
    """`data.*`: how a folder becomes cases, splits and records."""

    # "written" is a default as a config holds it, where that differs from its checked form.
    image_size: Size = field(default=(224, 224), metadata={"written": 224})  # Height and width.
    resize: Annotated[str, one_of("pad", "stretch")] = "pad"
    # The bits in use in 16-bit files. None decides it once for the data set.
    bit_depth: Annotated[int | None, whole(8, 16).or_none()] = None
    # Several findings have commas between them.
    label_column: Annotated[str, _LABEL_COLUMN] = field(default="label", metadata=_NOT_TUNABLE)
    ordinal: Flag = field(default=False, metadata=_NOT_TUNABLE)  # Whether the classes are ordered.
    # The column of each role.
    columns: Mapping[str, Annotated[str, TEXT]] = field(default_factory=dict, metadata=_NOT_TUNABLE)
    # In order; no other label may occur.
    classes: Labels = field(default=(), metadata={"written": None} | _NOT_TUNABLE)
    merge_classes: Annotated[Mapping[str, tuple[str, ...]], _MERGES] = field(
        default_factory=dict, metadata={"written": None} | _NOT_TUNABLE
    )
    # Their cases are left out.
    drop_classes: Labels = field(default=(), metadata={"written": None} | _NOT_TUNABLE)
    positive_class: Annotated[str | None, TEXT.or_none()] = None
    # The classes without a finding: "auto", "none" or their names.
    background: Labels = field(default=("auto",), metadata={"written": "auto"})
    split_seed: Annotated[int, _SEED] = field(default=0, metadata=_NOT_TUNABLE)
    validation_share: BelowOne = field(default=0.15, metadata=_NOT_TUNABLE)
    test_share: BelowOne = field(default=0.2, metadata=_NOT_TUNABLE)
    # Cross-validation cuts all but the test split into `folds` parts, of which `fold` validates.
    folds: Annotated[int | None, whole(2, MAX_FOLDS).or_none()] = field(default=None, metadata=_NOT_TUNABLE)
    fold: Annotated[int | None, whole(0, MAX_FOLDS - 1).or_none()] = field(default=None, metadata=_REPEAT)
    # All cases are cut into `test_folds` parts, of which `test_fold` is the test split.
    test_folds: Annotated[int | None, whole(2, MAX_FOLDS).or_none()] = field(
        default=None, metadata=_NOT_TUNABLE
    )
    test_fold: Annotated[int | None, whole(0, MAX_FOLDS - 1).or_none()] = field(
        default=None, metadata=_REPEAT
    )
    find_copies: Flag = field(default=True, metadata=_NOT_TUNABLE)  # Other than identical ones.
    # Whether ids shared with the data of the run that `pretrained` names are of other cases and patients.
    unrelated: Flag = field(default=False, metadata=_NOT_TUNABLE)
    extra_cases: Flag = False  # SIIM-ACR: also train on images outside the published split.
    readers: Labels = field(default=(), metadata={"written": None})  # Whose gaze; empty pools everyone's.
    gaze_units: Annotated[str, one_of("auto", "fractions", "pixels")] = "auto"
    gaze_sigma: Annotated[float, _SIGMA] = 25 / 1024
    gaze_cutoff: Annotated[float, _CUTOFF] = 6.0  # In sigmas.
    simulate_gaze: Flag = False  # From the masks, in place of any reader's gaze.
    marker: Annotated[float | None, _MARKER.or_none()] = None  # None plants no marker.
    marker_seed: Annotated[int, _SEED] = 0
    marker_shape: Annotated[str, one_of("cross", "square", "disc", "ring")] = "cross"
    marker_size: Annotated[float, _FRACTION] = 0.1  # Of the image's shorter side.
    marker_opacity: Annotated[float, _FRACTION] = 1.0
    shortcut: Annotated[str | None, TEXT.or_none()] = None  # The column that robust AUC is scored by.

    @property
    def shortcut_column(self) -> str | None:
        return self.shortcut or (None if self.marker is None else MARKER_COLUMN)

    @property
    def caveats(self) -> list[str]:
        """Sentences that say what is made up in the data. Logs and results repeat them."""
        sentences = []
        if self.simulate_gaze:
            sentences.append("The gaze is simulated from masks, and is no reader's.")
        if self.marker is not None:
            sentences.append(
                f"A planted marker follows the label in {100 * self.marker:g}% of the training and validation "
                "cases, and is random in test."
            )
        return sentences

    @property
    def label_columns(self) -> tuple[str, ...]:
        return tuple(name.strip() for name in self.label_column.split(","))

    @classmethod
    def of(cls, source: DataSource = None) -> "DataConfig":
        """The checked settings from `config.data`, or from some of its keys."""
        if isinstance(source, DataConfig):
            return source
        data = read_group(cls, to_nested(source or {}), "data.")
        data.check_fold()
        return data

    def check_fold(self) -> None:
        for key, fold, count in (
            ("fold", self.fold, self.folds),
            ("test_fold", self.test_fold, self.test_folds),
        ):
            if count is None and fold is not None:
                raise UserError(f"data.{key} must be None unless data.{key}s is set, not {fold}.")
            if count is not None and fold not in range(count):
                raise UserError(f"data.{key} must be a whole number from 0 to {count - 1}, not {fold}.")


@dataclass(frozen=True)
class InputConfig:
    """`input.*`: how a record becomes what the model sees."""

    kind: str = "image"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # Of pixels from 0 to 1.
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    columns: tuple[str, ...] = ()  # Of labels.csv, handed to the loss terms.
    options: OtherKeys = field(default_factory=dict)  # Fields of the kind's class, such as a bag's `patches`.


@dataclass(frozen=True)
class BasicChanges:
    """The largest random change of each basic sort."""

    probability: Share = 0.5
    flip: Flag = True
    shift: Number = 0.0625
    scale: Number = 0.1
    rotation: Number = 15.0  # In degrees.
    brightness: Number = 0.2
    contrast: Number = 0.2
    gamma: Number = 0.2


@dataclass(frozen=True)
class AugmentationConfig:
    """`augment.NAME.*`."""

    function: str | Callable[..., object]
    per_example: Flag = False  # The promise that rows do not interact.
    normalised: Flag = True  # If not, it comes before the normalisation, and sees pixels from 0 to 1.
    static: Labels = ()  # The options that are not traced.
    options: OtherKeys = field(default_factory=dict)


@dataclass(frozen=True)
class AugmentConfig(BasicChanges):
    """`augment.*`."""

    flip_vertical: Flag = False
    # They follow the basic changes, in the order of their names.
    further: Mapping[str, AugmentationConfig] = field(default_factory=dict, metadata=OTHER_GROUPS)


@dataclass(frozen=True)
class MetricConfig:
    """`metrics.NAME.*`."""

    function: str | Callable[..., float]  # In a stored config, "python:" and its name.
    higher_is_better: Flag = True
    options: OtherKeys = field(default_factory=dict)


@dataclass(frozen=True)
class ModelConfig:
    """`model.*`. models/registry.py checks the fields against the network's."""

    network: str | type | None = None  # A shipped name, or a subclass of Model.
    fields: OtherKeys = field(default_factory=dict)


@dataclass(frozen=True)
class TermConfig:
    """`loss.NAME.*`. losses/registry.py checks the options against the function's signature."""

    function: str | Callable[..., object]
    weight: Number = 1.0
    schedule: str | Callable[[float], float] = "constant"  # A factor on the weight.
    per_example: Annotated[bool | None, FLAG] = None  # None leaves it to what the function declares.
    static: Labels = ()  # The options that are not traced.
    options: OtherKeys = field(default_factory=dict)


@dataclass(frozen=True)
class StageConfig:
    """`stages.NAME.*`."""

    share: Positive  # Of the steps.
    terms: Names
    freeze: Names = ()
    model: Mapping[str, object] = field(default_factory=dict)  # Fields that differ in this stage.


@dataclass(frozen=True)
class TrainConfig:
    """`train.*`."""

    epochs: Positive = field(default=200, metadata=_LENGTH)
    steps: OptionalCount = field(default=None, metadata=_LENGTH)  # Wins over epochs.
    batch_size: Annotated[int, whole(1, 65536)] = field(default=8, metadata=_PREDICTION)  # Over all devices.
    microbatch_size: OptionalCount = None
    norm_group: OptionalCount = None  # The examples that share batch statistics. None is the microbatch.
    optimizer: Annotated[str | Callable[..., object], _OPTIMIZER] = "adam"
    learning_rate: NotNegative = field(default=2e-4, metadata=_UPDATE)
    # By part, such as "backbone".
    rate_factors: Mapping[str, NotNegative] = field(default_factory=dict, metadata=_UPDATE)
    momentum: BelowOne = field(default=0.9, metadata=_UPDATE)
    weight_decay: NotNegative = field(default=0.0, metadata=_UPDATE)
    clip_norm: Annotated[float | None, POSITIVE.or_none()] = field(default=None, metadata=_UPDATE)
    schedule: Annotated[str | Callable[[float], float], name_or_function("of the share done")] = field(
        default="constant", metadata=_UPDATE
    )
    warmup_share: BelowOne = field(default=0.0, metadata=_UPDATE)
    decay_epochs: Positive = field(default=50, metadata=_UPDATE)
    decay_factor: Share = field(default=0.5, metadata=_UPDATE)
    freeze: Names = ()
    freeze_norm: bool = False
    # Controls: "other" is another training image's gaze, "mean" their mean map, and "mask" the lesion.
    gaze: Annotated[str, one_of("own", "other", "mean", "mask")] = "own"
    gaze_share: Share = 1.0  # Of the training cases with gaze, the share that keeps it.
    sampler: Annotated[str | Callable[..., object], name_or_function("that draws cases")] = "shuffle"
    cases: OptionalCount = None  # The size of a stratified subset of the training split.
    # None is the task's main score.
    select: Annotated[str | None, TEXT.or_none()] = field(default=None, metadata=_MODEL)
    # None marks a run from before this key, which stays uncalibrated.
    calibrate: Annotated[bool | None, FLAG.or_none()] = field(
        default=True, metadata={"role": Role.MODEL | Role.NOT_TUNABLE}
    )
    operating_point: Annotated[str, _OPERATING_POINT] = field(
        default="youden", metadata={"role": Role.MODEL | Role.PREDICTION}
    )
    patience: OptionalCount = field(default=None, metadata=_MODEL)  # In validations.
    # The decay of the averaged weights.
    ema: Annotated[float | None, BELOW_ONE.or_none()] = field(default=None, metadata=_UPDATE)
    # Names, or the user's objects. They are neither fingerprinted nor copied.
    loggers: Annotated[tuple[object, ...], _LOGGERS] = field(default=("tensorboard",), metadata=_INCIDENTAL)
    # How batches reach the devices. All ways give the same batches.
    loading: Annotated[str, one_of("auto", "device", "processes", "threads")] = field(
        default="auto", metadata=_INCIDENTAL
    )
    log_every: Count = field(default=10, metadata=_INCIDENTAL)  # In steps, as are the next two.
    checkpoint_every: OptionalCount = field(default=None, metadata=_INCIDENTAL)  # None goes by the clock.
    validate_every: OptionalCount = field(default=None, metadata=_MODEL)  # None is each epoch.
    checkpoint_minutes: Positive = field(default=10, metadata=_INCIDENTAL)


@dataclass(frozen=True)
class Config:
    """A checked config. To change one, use `load_config(config, overrides)`, which keeps `written` true."""

    name: str = field(default="custom", metadata=_INCIDENTAL)  # Of the preset or file.
    file: str | None = field(default=None, metadata=_INCIDENTAL)  # The user's file that it came from.
    seed: Annotated[int, whole(0)] = field(default=0, metadata=_REPEAT)
    precision: Annotated[str, one_of("float32", "bfloat16", "float64")] = field(
        default="float32", metadata=_PREDICTION
    )
    matmul_precision: Annotated[str, one_of("auto", "highest", "high", "default")] = field(
        default="auto", metadata=_PREDICTION
    )
    deterministic: bool = field(default=False, metadata={"role": Role.INCIDENTAL | Role.PREDICTION})
    remat: bool = field(default=False, metadata=_INCIDENTAL)
    pretrained: str | None = "imagenet"
    data: DataConfig = field(default=DataConfig(), metadata=_PREDICTION)
    input: InputConfig = field(default=InputConfig(), metadata=_PREDICTION)
    augment: AugmentConfig = field(default=AugmentConfig(), metadata=_UPDATE)
    model: ModelConfig = field(default=ModelConfig(), metadata={"role": Role.MODEL | Role.PREDICTION})
    loss: Mapping[str, TermConfig] = field(default_factory=dict, metadata=_MODEL)
    metrics: Mapping[str, MetricConfig] = field(default_factory=dict, metadata=_MODEL)
    train: TrainConfig = TrainConfig()
    stages: Mapping[str, StageConfig] = field(default_factory=dict)
    # The keys and values as the user gave them, which is what a run stores and shows.
    written: Nested = field(default_factory=dict, compare=False, repr=False, metadata=NOT_A_KEY)

    @classmethod
    def of(cls, source: "Config | ConfigDict | Mapping[str, object]") -> "Config":
        if isinstance(source, Config):
            return source
        config = cls.draft(to_nested(source))
        config.data.check_fold()
        return config

    @classmethod
    def draft(cls, written: Nested) -> Self:
        """A checked config whose folds may still be open, because a config file or a sweep sets them later."""
        _check_entries(written, "loss", {"function", "weight", "schedule"}, "term(function, weight)")
        _check_entries(written, "metrics", {"function"}, "metric(function)")
        _check_augmentations(written.get("augment", {}))
        _check_entries(written, "stages", {"share", "terms", "freeze", "model"}, "stage(share, terms)")
        config = dataclasses.replace(read_group(cls, written), written=written)
        if not config.loss:
            raise UserError("The config has no loss term.")
        for name, stage in config.stages.items():
            if absent := [term for term in stage.terms if term not in config.loss]:
                raise UserError(
                    f"stages.{name}.terms names {absent[0]!r}, which is no entry of loss. "
                    f"{suggest(absent[0], config.loss)}"
                )
        return config


@functools.cache
def keys_with(roles: Role) -> tuple[str, ...]:
    """The keys and groups that have any of the roles."""
    return tuple(key for key, own in fields_below(Config) if own.metadata.get("role", Role(0)) & roles)


def has_role(key: str, roles: Role) -> bool:
    """Whether a key such as "loss.cls.weight", or a group that holds it, has any of the roles."""
    return any(key == marked or key.startswith(f"{marked}.") for marked in keys_with(roles))


def _check_augmentations(group: Nested) -> None:
    for name, entry in group.items():
        is_entry = isinstance(entry, dict)
        if name in keys_of(AugmentConfig):
            if is_entry or callable(entry):
                raise UserError(f"augment.{name} is a key of the basic changes. Give yours another name.")
        elif callable(entry) or (is_entry and "function" not in entry):
            raise UserError(f"augment.{name} must be made by vcc_jax.augmentation(function).")


def _check_entries(written: Nested, group: str, needed: set[str], call: str) -> None:
    for name, entry in written.get(group, {}).items():
        if not isinstance(entry, dict) or not needed <= entry.keys():
            raise UserError(f"{group}.{name} must be made by vcc_jax.{call}.")
