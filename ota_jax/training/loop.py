"""The training loop."""

import contextlib
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from etils import epath
from jax import Array

from ota_jax.assignment.structures import Batch
from ota_jax.data.dataset import Dataset, report_issues
from ota_jax.data.image_record import record_images
from ota_jax.data.lookup import get_listed_mask
from ota_jax.errors import InputError, TrainingInterrupted, require
from ota_jax.evaluation.evaluator import compute_metrics
from ota_jax.inference.model import Model
from ota_jax.recipes.assigners import get_assigner_name
from ota_jax.recipes.recipe import Recipe
from ota_jax.runtime import storage
from ota_jax.runtime.console import log_message
from ota_jax.training import distributed
from ota_jax.training.callbacks import AssignmentVisualizer, BestModel
from ota_jax.training.checkpoints import CheckpointWriter, restore_checkpoint
from ota_jax.training.feature_cache import (
    MAX_CACHE_BYTES,
    FeatureCache,
    describe_cache,
    estimate_cache_bytes,
    is_encoder_frozen,
)
from ota_jax.training.gradient_check import validate_learned_gradients
from ota_jax.training.initialization import initialize_weights
from ota_jax.training.learned_settings import get_learned_values, merge_learned_values
from ota_jax.training.log import Log
from ota_jax.training.options import Callback, Options
from ota_jax.training.preemption import handle_preemption
from ota_jax.training.run_directory import RESULT, RunDirectory, build_config
from ota_jax.training.step import Metrics, State, Trainer, get_inference_weights
from ota_jax.training.step_timer import StepTimer
from ota_jax.training.summaries import describe_start, summarize_records
from ota_jax.weights.loading import BEST_WEIGHTS, CHECKPOINTS, FINAL_WEIGHTS
from ota_jax.weights.native import save

LOG_INTERVAL = 10
MAX_CONSECUTIVE_SKIPPED_STEPS = 10
PROFILED_STEPS = range(11, 17)


def train(
    recipe: Recipe,
    data: Dataset,
    validation: Dataset,
    out: epath.PathLike,
    options: Options = Options(),
) -> dict[str, Any]:
    """Train a detector, or resume its run, and return the content of `result.json`.

    Args:
        recipe: The detector and its training settings.
        data: The training set.
        validation: The validation set, which selects the best weights.
        out: The run directory, as a local path or a bucket URL.
        options: Execution options, which do not affect the result.
    """
    directory = RunDirectory(storage.make_absolute(storage.parse_path(out)))
    data, validation = _restore_split(directory, data, validation)
    data = data.with_classes(validation.with_classes(data.classes).classes)
    recipe = recipe.resolve_for_dataset(data)
    device_count = jax.device_count()
    divisor = device_count * recipe.accumulate
    require(
        recipe.batch_size % divisor == 0,
        f"The batch size, {recipe.batch_size}, must be a multiple of {divisor}: "
        f"{device_count} devices times {recipe.accumulate} microbatches.",
    )
    config = build_config(recipe, data, validation)

    def read_finished_result() -> dict[str, Any] | None:
        directory.validate_config(config, recipe)
        if not (directory.has_file(RESULT) and directory.has_file(FINAL_WEIGHTS)):
            return None
        log_message(f"{directory.path} has already finished.")
        return directory.read_json(RESULT)

    result = distributed.run_on_primary(read_finished_result)
    return result or _Run(recipe, data, validation, directory, options).execute(config)


def _restore_split(
    directory: RunDirectory, data: Dataset, validation: Dataset
) -> tuple[Dataset, Dataset]:
    """Return the split that a stored run lists, if `validation` was held out from `data`."""
    source = validation.parent
    if source is None or source is not data.parent or len(source) != len(data) + len(validation):
        return data, validation
    names = distributed.run_on_primary(directory.read_validation_images)
    is_held_out = get_listed_mask(source, names)
    is_listed = 0 < is_held_out.sum() == len(names) < len(source)
    return source.partition(is_held_out) if is_listed else (data, validation)


class _DispatchedStep(NamedTuple):
    """A step that has been dispatched to the devices, and may still be running."""

    step: int
    metrics: Metrics


class _Run:
    def __init__(
        self,
        recipe: Recipe,
        data: Dataset,
        validation: Dataset,
        directory: RunDirectory,
        options: Options,
    ) -> None:
        self.recipe = recipe
        self.data = data
        self.validation = validation
        self.directory = directory
        self.options = options
        self.total_steps = recipe.steps or 0
        self.mesh = distributed.create_mesh()
        self.trainer = Trainer(recipe, options.rematerialise)
        self.timer = StepTimer(recipe.batch_size)
        self.eval_every = options.eval_every or max(-(-self.total_steps // 5), 100)
        self.dropped_objects = 0
        self.callbacks: list[Callback] = []
        self.training_images: Future[str] | None = None

    def execute(self, config: dict[str, Any]) -> dict[str, Any]:
        path = self.directory.path
        has_checkpoints, has_result = distributed.run_on_primary(
            lambda: [self.directory.has_file(name) for name in (CHECKPOINTS, RESULT)]
        )
        # An error in the initial weights should be raised before the directory is written to.
        state = None if has_checkpoints or has_result else self._init_state()
        with self.directory.lock(config, self.recipe) as verify_lock:
            checkpoint = restore_checkpoint(path / CHECKPOINTS, self._get_abstract_state)
            require(
                checkpoint or not has_result,
                f"{path} has finished, but has neither {FINAL_WEIGHTS} nor a checkpoint to restore it from.",
            )
            start_step = checkpoint.step if checkpoint else 0
            state = checkpoint.state if checkpoint else state or self._init_state()
            self.log = distributed.run_on_all_hosts(lambda: Log(path, start_step, self.total_steps))
            self.best_model = BestModel(path / BEST_WEIGHTS, self.log.records)
            if checkpoint:
                self.dropped_objects = self._get_dropped_objects(checkpoint.counters)
            with (
                self.log,
                CheckpointWriter(path / CHECKPOINTS, self.options.keep) as writer,
                ThreadPoolExecutor(1) as pool,
            ):
                if distributed.is_primary_process():
                    report_issues(self.data.issues + self.validation.issues)
                    self.training_images = pool.submit(record_images, self.data)
                    visualizer = AssignmentVisualizer(
                        self.log, self.recipe.assigner, self.validation, self.options.pictures
                    )
                    self.callbacks = [self.best_model, visualizer, *self.options.callbacks]
                for message in describe_start(self.recipe, self.data, start_step):
                    self.log.log_message(message)
                for callback in self.callbacks:
                    callback.on_start(start_step, config["settings"])
                if start_step < self.total_steps:
                    state = self._run_steps(state, start_step, writer, verify_lock)
            model = self._build_model(state)
            keep_result = has_result and start_step == self.total_steps
            result = distributed.run_on_primary(lambda: self._write_results(model, keep_result))
        for callback in self.callbacks:
            callback.on_end(result)
        return result

    def _get_dropped_objects(self, counters: dict[str, int]) -> int:
        """Return the total so far. A checkpoint without counters has it in `metrics.jsonl`."""
        logged = self.log.records[-1] if self.log.records else {}
        return (logged | counters).get("dropped_objects", 0)

    def _get_abstract_state(self) -> State:
        state = jax.eval_shape(self.trainer.init_state, self.recipe.detector.get_weight_shapes(), 0)
        shardings = distributed.get_state_shardings(state, self.mesh, self.options.shard_state)
        return jax.tree.map(
            lambda array, sharding: array.update(sharding=sharding), state, shardings
        )

    def _init_state(self) -> State:
        validate_learned_gradients(self.recipe)
        report = log_message if distributed.is_primary_process() else lambda _: None
        weights = distributed.run_on_all_hosts(
            lambda: initialize_weights(self.recipe, self.data.classes, report)
        )
        state = jax.eval_shape(self.trainer.init_state, weights, 0)
        shardings = distributed.get_state_shardings(state, self.mesh, self.options.shard_state)
        return jax.jit(self.trainer.init_state, out_shardings=shardings)(weights, self.recipe.seed)

    def _train_step(self, state: State, batch: Batch, dropped: Array) -> tuple[State, Metrics]:
        """Take one step, and add the input statistics of the global batch to its metrics."""
        state, metrics = self.trainer.step(state, batch)
        _, height, width, _ = batch.images.shape
        padding = 1 - batch.targets.image_size.prod(axis=1).mean() / (height * width)
        return state, metrics | {"padding": padding, "dropped_objects": dropped.sum()}

    def _run_steps(
        self,
        state: State,
        start_step: int,
        writer: CheckpointWriter,
        verify_lock: Callable[[], None],
    ) -> State:
        state_shardings = jax.tree.map(lambda array: array.sharding, state)
        out_shardings = state_shardings, distributed.get_replicated_sharding(self.mesh)
        train_step = jax.jit(self._train_step, donate_argnums=0, out_shardings=out_shardings)
        loader = self.recipe.create_loader(self.data)
        batches = loader.stream(start_step, self.total_steps, self.options.workers)
        feature_cache = self._create_feature_cache(state)
        pending = None
        with (
            handle_preemption() as should_stop,
            contextlib.closing(batches),
            contextlib.ExitStack() as profiler,
        ):
            for step in range(start_step + 1, self.total_steps + 1):
                if self.options.profile and step - start_step == PROFILED_STEPS[0]:
                    profiler.enter_context(self._trace())
                batch, dropped = self.timer.fetch_batch(batches)
                if feature_cache:
                    batch = feature_cache.add_features(batch)
                batch, dropped = distributed.create_global_batch((batch, dropped), self.mesh)
                with jax.set_mesh(self.mesh):
                    state, metrics = train_step(state, batch, dropped)
                self.timer.record_batch_shape(batch.images.shape)
                verify_lock()
                # The previous step is read only now, so that the devices always have work queued.
                self._report_step(pending)
                self.timer.record_completion(step if metrics["loss"].is_ready() else step - 1)
                pending = _DispatchedStep(step, metrics)
                if self.options.profile and step - start_step == PROFILED_STEPS[-1]:
                    jax.block_until_ready(metrics)
                    profiler.close()
                    self.timer.restart(step)
                is_stopping = should_stop(step)
                is_last = step == self.total_steps
                is_evaluated = step % self.eval_every == 0 or is_last
                is_saved = step % self.options.save_every == 0 or is_last or is_stopping
                if is_evaluated or is_saved or step == start_step + 1:
                    jax.block_until_ready(metrics)
                    self.timer.record_completion(step)
                    self._report_step(pending, self._evaluate(state, step) if is_evaluated else {})
                    pending = None
                    if is_saved:
                        self.log.flush()
                        writer.save(step, state, {"dropped_objects": self.dropped_objects})
                    self.timer.restart(step)
                if is_stopping and not is_last:
                    raise TrainingInterrupted(
                        f"Stopped and saved at step {step}. Run it again to resume."
                    )
        return state

    def _create_feature_cache(self, state: State) -> FeatureCache | None:
        weights = state.trained | state.fixed
        if not is_encoder_frozen(self.recipe.detector, state.trained):
            return None
        byte_count = estimate_cache_bytes(self.recipe, weights, len(self.data))
        self.log.log_message(describe_cache(byte_count))
        if byte_count > MAX_CACHE_BYTES:
            return None
        return FeatureCache(self.recipe, distributed.copy_to_host(weights, self.mesh))

    @contextlib.contextmanager
    def _trace(self) -> Generator[None]:
        destination = self.directory.path / "tensorboard"
        with storage.stage_directory(destination) as directory, jax.profiler.trace(directory):
            yield

    def _report_step(
        self, dispatched: _DispatchedStep | None, scores: dict[str, Any] | None = None
    ) -> None:
        if dispatched is None:
            return
        step = dispatched.step
        values = {name: array.item() for name, array in jax.device_get(dispatched.metrics).items()}
        if values.pop("skipped_in_a_row") >= MAX_CONSECUTIVE_SKIPPED_STEPS:
            raise InputError(
                f"The loss or its gradient was not finite for {MAX_CONSECUTIVE_SKIPPED_STEPS} steps "
                f"in a row, up to step {step}. Try a lower optimizer.rate."
            )
        if values["dropped_objects"] and not self.dropped_objects:
            self.log.log_message(
                f"Some objects do not fit in {self.recipe.slots} slots, and are left out."
            )
        self.dropped_objects += values["dropped_objects"]
        values["dropped_objects"] = self.dropped_objects
        if scores or step == 1 or step % LOG_INTERVAL == 0:
            speed = self.timer.get_recent_metrics()
            record = values | speed | (scores or {})
            self.log.write_metrics(step, record)
            for callback in self.callbacks:
                callback.on_metrics(
                    step, {name: value for name, value in record.items() if value is not None}
                )
            self.log.update_progress(step, values["loss"], speed.get("images_per_second"))

    def _build_model(self, state: State) -> Model:
        learned = distributed.copy_to_host(
            get_learned_values(state.trained, state.fixed), self.mesh
        )
        settings = merge_learned_values(self.recipe.settings(), learned)
        return Model(
            self.recipe.detector.for_inference(),
            distributed.copy_to_host(get_inference_weights(state, self.recipe.detector), self.mesh),
            self.data.classes,
            get_assigner_name(self.recipe),
            self.validation.compute_fingerprint(),
            self.training_images.result() if self.training_images else None,
            assigner_settings=settings.assigner,
            learned_settings=settings.learned,
        )

    def _evaluate(self, state: State, step: int) -> dict[str, Any]:
        model = self._build_model(state)
        scores = compute_metrics(model, self.validation).summary()
        formatted_scores = ", ".join(
            f"{name} {scores[name]:.3f}"
            for name in ("AP", "AP50", "PQ")
            if scores.get(name) is not None
        )
        self.log.log_message(f"Step {step}: {formatted_scores or 'no objects to score'}.")
        for callback in self.callbacks:
            callback.on_evaluation(step, model, scores)
        return scores

    def _write_results(self, model: Model, keep_result: bool) -> dict[str, Any]:
        path = self.directory.path
        save(model, path / FINAL_WEIGHTS)
        if keep_result:
            log_message(f"Restored {path / FINAL_WEIGHTS} from the last checkpoint.")
            return self.directory.read_json(RESULT)
        records = self.log.records
        require(
            records and "AP" in records[-1],
            f"The final scores are missing from metrics.jsonl in {path}. {FINAL_WEIGHTS} is complete, and "
            "`ota-jax eval` scores it.",
        )
        best = self.best_model.score
        result = (
            summarize_records(records)
            | {"best_AP": best["AP"], "best_step": best["step"], "steps": self.total_steps}
            | self.validation.get_counts()
            | {"train_images": len(self.data), "seconds_per_step": self.timer.seconds_per_step}
        )
        storage.write_json(path / RESULT, result)
        return result
