"""Real programs give the same results with the swap-in."""

import copy

import lanefold
import pytest
import torch

from examples import sample_and_train
from tests.support.marks import on, on_hardware


@on_hardware
@pytest.mark.download
@pytest.mark.slow
def test_distilgpt2_samples_the_same_tokens(backend):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).to(backend.device)
    prompt = AutoTokenizer.from_pretrained(name)("A prefix sum is", return_tensors="pt")

    def sample():
        torch.manual_seed(0)
        settings = {"do_sample": True, "top_p": 0.9, "top_k": 0, "num_return_sequences": 2}
        return model.generate(
            **prompt.to(backend.device), min_new_tokens=30, max_new_tokens=30, **settings
        )

    stock = sample()
    with lanefold.enabled():
        swapped = sample()
    assert torch.equal(swapped, stock)
    assert lanefold.stats()["cumsum"].served >= 30
    assert not any(stats.handed_back for stats in lanefold.stats().values())


def _detr(device):
    from transformers import DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").to(device)
    pixels = torch.randn(1, 3, 96, 128, device=device)
    return lambda: model(pixel_values=pixels).pred_boxes, "cumsum"


def _t5(device):
    from transformers import T5ForConditionalGeneration

    model = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small").to(device)
    tokens = torch.randint(1000, (2, 12), device=device)
    return lambda: model(input_ids=tokens, decoder_input_ids=tokens, use_cache=False).logits, "mean"


@on_hardware
@pytest.mark.download
@pytest.mark.slow
@pytest.mark.parametrize("load", [_detr, _t5], ids=["detr", "t5"])
@torch.no_grad()
def test_same_outputs_eager_and_compiled(backend, load, pytestconfig):
    # Compiling DETR takes minutes.
    compiles = load is _t5 or pytestconfig.getoption("all_combinations")
    forward, op = load(backend.device)
    stock = forward()
    with lanefold.enabled():
        results = [forward()]
        assert lanefold.stats()[op].served > 0
        if compiles:
            results.append(torch.compile(forward)())
    assert not any(stats.handed_back for stats in lanefold.stats().values())
    for result in results:
        assert (result - stock).abs().max() <= 1e-4 * stock.abs().max()


def test_a_training_step_has_the_same_gradients(backend):
    stock = sample_and_train.Model(vocabulary=50, width=16).to(backend.device)
    swapped = copy.deepcopy(stock)
    tokens = torch.randint(50, (2, 24), device=backend.device)
    stock.loss(tokens).backward()
    with lanefold.enabled():
        loss = swapped.loss(tokens)
        forward = lanefold.stats()
        loss.backward()
    for ours, theirs in zip(swapped.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    assert forward["var_mean"].served > 0
    assert lanefold.stats()["cumsum"].served > forward["cumsum"].served > 0
    assert not any(stats.handed_back for stats in lanefold.stats().values())


@on(lambda backend: backend.is_gpu)
def test_the_example_model_trains_and_samples_the_same_tokens(backend):
    def train_and_sample():
        torch.manual_seed(0)
        model = sample_and_train.Model(vocabulary=50, width=16).to(backend.device)
        tokens = torch.randint(50, (2, 24), device=backend.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        losses = []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(model.loss(tokens))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses), model.sample(tokens[:, :6], 6)

    stock = train_and_sample()
    with lanefold.enabled():
        losses, tokens = train_and_sample()
    assert losses[-1] < losses[0]
    torch.testing.assert_close(losses, stock[0])
    assert torch.equal(tokens, stock[1])
    assert lanefold.stats()["cumsum"].served >= 6
    assert not any(stats.handed_back for stats in lanefold.stats().values())


@pytest.mark.slow
def test_the_example_reports_agreement_calls_and_times(capsys):
    sample_and_train.main()
    report = capsys.readouterr().out
    assert "same tokens: True" in report
    assert "cumsum" in report
    assert " ms " in report
