"""What can be refused before any data is read."""

from vcc_jax.configuration.schema import Config
from vcc_jax.errors import UserError, suggest
from vcc_jax.losses.registry import bind_term
from vcc_jax.models.registry import check_fields, fields_of
from vcc_jax.runtime.method import Method
from vcc_jax.training.optimizers import find_optimizer
from vcc_jax.training.plan import rate_schedule, term_weight


def check_config(config: Config) -> Method:
    """Refuses unknown names and options. Returns the method without its classes, which only the data knows."""
    train = config.train
    if train.microbatch_size and train.batch_size % train.microbatch_size:
        raise UserError("train.microbatch_size must divide train.batch_size.")
    for name, term in config.loss.items():
        bind_term(name, term)
        term_weight(name, term, progress=0.0)
    rate_schedule(train.schedule)
    find_optimizer(train.optimizer)
    outline = Method.from_config(config, classes=None)
    _check_stage_fields(config, type(outline.model))
    if train.gaze_share < 1 and outline.needs_gaze():
        raise UserError("This method needs every case's gaze, so train.gaze_share must be 1.")
    return outline


def _check_stage_fields(config: Config, network: type) -> None:
    known = fields_of(network)
    for name, stage in config.stages.items():
        if unknown := sorted(stage.model.keys() - known):
            field = unknown[0]
            is_of_training = hasattr(config.train, field)
            advice = f"train.{field} holds for all stages." if is_of_training else suggest(field, known)
            raise UserError(
                f"Stage {name} sets {field}, but a stage sets only fields of the model, and "
                f"{network.__name__} has none of that name. {advice}"
            )
        check_fields(network, stage.model, prefix=f"stages.{name}.model.")
