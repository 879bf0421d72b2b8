"""A Wasserstein GAN: two optimizers with dependent steps, and clamped weights."""

import torch
from own_loop.scripts.common import EPOCHS, batches, mlp

generator, model, loader = mlp(4, 4), mlp(4, 1), batches()
for_generator = torch.optim.RMSprop(generator.parameters(), lr=0.005, eps=1e-3)
for_critic = torch.optim.RMSprop(model.parameters(), lr=0.005, eps=1e-3)
# join [generator, model], [for_generator, for_critic]
for _ in range(EPOCHS):
    for x, _ in loader:
        real, noise = x.split(4, dim=1)
        model.zero_grad()
        (-model(real).mean()).backward()
        fake = generator(noise)
        model(fake.detach()).mean().backward()
        for_critic.step()
        for parameter in model.parameters():
            parameter.data = parameter.data.clamp(-0.3, 0.3)
        generator.zero_grad()
        (-model(fake).mean()).backward()
        for_generator.step()
result = {"generator": generator.state_dict(), "critic": model.state_dict()}
