"""The baselines of the speed benchmark: plain PyTorch in fp32, with no Trainer."""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score

from lightning_mil.data.loaders import TrainingLoader
from lightning_mil.tasks import ReinforcedMIL
from lightning_mil.tasks.steps.reinforce import Reinforce


def algorithm_1(task, data, epochs):
    """Algorithm 1 line by line, on the task's networks, with validation on 10 selections."""

    network = task.network

    def tensors(split):
        bags = data.view().bags(split)
        batch = network.fetch(bags, np.arange(len(bags)))
        return batch.features.float(), batch.targets

    def select(features):
        probabilities = network.policy[0](features, None).sigmoid()
        chosen = torch.multinomial(probabilities.detach(), network.bag_size)
        bags = features[torch.arange(len(features))[:, None], chosen]
        return bags, probabilities, chosen

    def classify(bags):
        return network.classifier(bags, torch.ones_like(bags[..., 0], dtype=torch.bool))

    @torch.no_grad()
    def validation_f1(bags):
        task.eval()
        predicted = classify(bags).argmax(1)
        task.train()
        return f1_score(val_targets.cpu(), predicted.cpu(), average="macro")

    (features, targets), (val_features, val_targets) = tensors("train"), tensors("val")
    classifier_optimizer, policy_optimizer, _ = task.configure_optimizers()[0]
    for _ in range(epochs):
        with torch.no_grad():
            val_bags = select(val_features)[0]
        rewards, log_probabilities, regulariser = [], [], 0
        for members in torch.randperm(len(features)).split(task.batch_spec.batch_size):
            bags, probabilities, chosen = select(features[members])
            classifier_optimizer.zero_grad()
            F.cross_entropy(classify(bags), targets[members]).backward()
            classifier_optimizer.step()
            rewards += [validation_f1(val_bags)] * len(members)
            log_probabilities.append(probabilities.gather(1, chosen).log().mean(1))
            regulariser = regulariser + probabilities.sum()
        rewards = torch.tensor(rewards, device=task.device)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-8)
        policy_optimizer.zero_grad()
        (task.beta * regulariser - advantages @ torch.cat(log_probabilities)).backward()
        policy_optimizer.step()
        with torch.no_grad():
            for _ in range(10):
                validation_f1(select(val_features)[0])


def reinforce(data, epochs, device):
    """The default model's own arithmetic."""
    task, train, val = ReinforcedMIL(), data.view().bags("train"), data.view().bags("val")
    task.build(data.view().schema)
    task.model.fit_statistics(train)
    (network,) = task.to(device).networks
    optimizers = [
        task.adamw(network.classifier, task.learning_rate, fused=True),
        task.adamw(network.policy, task.options["policy_learning_rate"], fused=True),
    ]

    def update(place, loss):
        loss.backward()
        optimizers[place].step()
        optimizers[place].zero_grad()

    task.update, steps = update, Reinforce(task, [network], train, 0)
    for epoch in range(epochs):
        task.train()
        for members in TrainingLoader(train, lambda: (0, 1), lambda e=epoch: e, 0, 32).plan():
            steps.step(network.fetch(train, members), warming_up=epoch < task.warmup_epochs)
        task.model.only.metrics("val", val, task.model.read(val))
