"""The host's side of launches and replays. It leans on private parts of PyTorch, which a release may move."""

import null_device
import pytest
import torch
from builders import arguments
from models import compiled
from null_device import kernels_of
from samples import SMALL, sample
from serving import FAMILIES, batch_for, encoder, first_arguments, run_alone, settle, way_of, with_any_batch

from encfuse import capture
from encfuse.ops import copies, driver, recording
from encfuse.replay import Replay
from encfuse.testing import gemma_patches


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return null_device.environment(tmp_path_factory.mktemp("null"))


def ours(names):
    return [name for name in names if name.startswith("encfuse") and name != copies.KERNEL.name]


def replay(family):
    null_device.skip_nvcc()
    model, inputs = encoder(family, "cuda"), batch_for(family, "cuda")
    fast = compiled(model)
    direct = ours(kernels_of(lambda: fast(**inputs)))
    assert len(direct) >= 5
    assert [way_of(fast, **inputs) for _ in range(2)] == ["direct", "replay"]

    # A guess that raises is silent, and costs only time.
    with first_arguments(Replay, "_replay") as unguessed, first_arguments(capture.Pool, "run") as runs:
        assert ours(kernels_of(lambda: fast(**inputs))) == direct
    assert len(runs) > len(unguessed)


@pytest.mark.parametrize("family", FAMILIES)
def test_replay_holds_the_direct_calls_kernels_and_has_a_head_start(family, environment):
    run_alone(replay, family, environment=environment)


def replay_with_floats_as_inputs():
    null_device.skip_nvcc()
    model, inputs = encoder("gemma", "cuda"), batch_for("gemma", "cuda")
    fast = compiled(model, dynamic=True)
    for scaling in (1.5, 0.5):
        model.encoder.rotary_emb.attention_scaling = scaling
        assert [way_of(fast, **inputs) for _ in range(3)] == ["direct", "direct", "replay"]


def test_each_value_of_a_float_has_its_own_replay(environment):
    run_alone(replay_with_floats_as_inputs, environment=environment)


def embed_the_largest_image():
    null_device.skip_nvcc()
    model = encoder("gemma", "cuda")
    inputs = {name: x.cuda() for name, x in gemma_patches([(84, 117)], 10080).items()}
    assert ours(kernels_of(lambda: compiled(model)(**inputs)))


def test_one_long_row_of_indices_can_be_checked(environment):
    run_alone(embed_the_largest_image, environment=environment)


def serve_and_drop():
    null_device.skip_nvcc()
    model = encoder("clip", "cuda")
    fast = compiled(model)
    for batch in (4, 300):
        inputs = with_any_batch(batch_for("clip", "cuda", batch))
        assert [way_of(fast, **inputs) for _ in range(3)] == ["direct", "direct", "replay"]
    assert capture.bytes_held(inputs["input_ids"].device)
    del model, fast, inputs
    settle()
    assert not torch.cuda.memory_reserved()


def test_graphs_give_their_memory_back_with_the_model(environment):
    run_alone(serve_and_drop, environment=environment)


def repeat_calls():
    null_device.skip_nvcc()
    for name in SMALL:
        first, second = sample(name, "cuda"), sample(name, "cuda")
        recording.forget()
        planned = kernels_of(lambda call=first: call.overload(*arguments(call)))
        with first_arguments(driver, "launch") as planned_again:
            assert kernels_of(lambda call=second: call.overload(*arguments(call))) == planned, name
        assert set(planned) <= {kernel.name for kernel in first.kernels()}, name
        assert bool(planned) != name.endswith("empty"), name
        if name.endswith("-plain") and all(x.is_contiguous() for x in first.tensors()):
            assert not planned_again, name


def test_every_op_launches_and_repeats_its_kernels(environment):
    run_alone(repeat_calls, environment=environment)
