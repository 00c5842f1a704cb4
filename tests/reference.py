"""What transformers computes for a model, in float32 on the cpu."""

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from tests.near_ties import near_ties

# Two logits this close may swap places when float32 sums are taken in another order.
TOLERANCE = 1e-3


class Reference:
    def __init__(self, model_dir, tolerance=TOLERANCE):
        self.tolerance = tolerance
        # The default kernel for experts takes only some widths.
        self.model = AutoModelForCausalLM.from_pretrained(
            model_dir, dtype=torch.float32, experts_implementation="eager"
        ).eval()
        self.model.generation_config = GenerationConfig()

    @torch.no_grad()
    def logits(self, token_ids):
        """Of shape (len(token_ids), vocab): row i scores the token that follows token i."""
        return self.model(torch.tensor([list(token_ids)]), use_cache=False).logits[0]

    @torch.no_grad()
    def greedy(self, prompt, count):
        """Exactly `count` tokens: no stop id, and none of the model's generation defaults."""
        options = GenerationConfig(max_new_tokens=count, do_sample=False)
        token_ids = torch.tensor([list(prompt)])
        mask = torch.ones_like(token_ids)
        output = self.model.generate(token_ids, generation_config=options, attention_mask=mask)
        return output[0, len(prompt) :].tolist()

    def assert_greedy(self, prompt, output):
        """Each token is the best one after those before it, or within the tolerance of the best."""
        assert len(output) > 0, "there is no output to compare"
        logits = self.logits([*prompt, *output][:-1])[len(prompt) - 1 :]
        for index, (token, scores) in enumerate(zip(output, logits, strict=True)):
            best = int(scores.argmax())
            if token != best:
                gap = float(scores[best] - scores[token])
                assert gap <= self.tolerance, (
                    f"output token {index} is {token}; transformers prefers {best} by {gap:.3g}"
                )
                near_ties.append(gap)
