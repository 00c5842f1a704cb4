"""KV passes from a prefill to a decode instance only if both have the same adapter weights."""

import asyncio
import shutil

from tests.executor.lora.support import SMALL, load, new_sequence
from tests.executor.transfer.support import complete, run_all, schedulers


def test_the_same_weights_are_pulled_and_others_are_computed_again(model, made, tmp_path):
    prompt, reference = list(new_sequence(0, "", length=70).token_ids), made["wide"].reference
    assert reference.greedy(prompt, 1) != made["uneven"].reference.greedy(prompt, 1)

    async def pulls_and_fallbacks():
        async with schedulers(prefill, decode) as (source, target):
            output = await complete(target, prompt, lora="a", prefill=source)
            reference.assert_greedy(prompt, output)
            return target.counters.pulls, target.counters.pull_fallbacks

    with run_all(model, SMALL | {"role": "prefill"}, SMALL | {"role": "decode"}) as (
        prefill,
        decode,
    ):
        load(decode, "a", made["wide"].folder)
        load(prefill, "a", shutil.copytree(made["wide"].folder, tmp_path / "copy"))
        assert asyncio.run(pulls_and_fallbacks()) == (1, 0)

        prefill.client.unload_lora("a", force=True)
        load(prefill, "a", made["uneven"].folder)
        assert asyncio.run(pulls_and_fallbacks()) == (0, 1)
