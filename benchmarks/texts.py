"""Model-written requests for the benchmarks of speculation, and a check of what they got."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.held import Prompts

TOKENS_OUT = 128  # fewer than any of the answers has
END_OF_TURN = 2  # SmolLM2's
_PHRASE, _MOST_REPEATED = 8, 0.25

_INVENTORY = '''def restock(inventory, deliveries, limit=500):
    """Add each delivery to the inventory, and return what did not fit."""
    overflow = {}
    for name, amount in deliveries:
        if amount <= 0:
            raise ValueError(f"bad amount for {name}: {amount}")
        total = inventory.get(name, 0) + amount
        if total > limit:
            overflow[name] = total - limit
            total = limit
        inventory[name] = total
    logger.info("restocked %d products", len(deliveries))
    return sorted(overflow.items(), key=lambda pair: pair[1], reverse=True)'''

_SETTINGS = """def read_settings(path):
    settings = {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            key, separator, value = line.partition("=")
            if not separator:
                raise SyntaxError(f"{path}:{number} has no equals sign")
            settings[key.strip().lower()] = value.strip()
    if "host" not in settings:
        settings["host"] = os.environ.get("DEFAULT_HOST", "localhost")
    return settings"""

_RETRY = """async function fetchWithRetry(url, attempts) {
  var delay = 250;
  for (var i = 1; i <= attempts; i++) {
    try {
      var response = await fetch(url, { headers: { Accept: "application/json" } });
      if (response.ok) {
        return await response.json();
      }
      console.warn(`attempt ${i} got status ${response.status}`);
    } catch (error) {
      console.error("network failure", error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, delay));
    delay = Math.min(delay * 2, 8000);
  }
  throw new Error(`gave up on ${url}`);
}"""

_LEASE = """1. Rent. The tenant pays the rent on the first working day of each month, by bank \
transfer to the account named by the landlord.

2. Repairs. The landlord keeps the roof, the outside walls, the pipes and the heating in good \
order. The tenant reports any damage in writing within seven days of noticing it. Urgent faults, \
such as a burst pipe or a loss of power, are mended within two days, and all others within a \
month. If the landlord fails to do so, the tenant may hire a qualified tradesperson and deduct the \
cost from the next payment, provided that the receipts are kept. Small jobs, including changing \
light bulbs, clearing drains and oiling hinges, are left to the tenant, who also looks after the \
garden and removes snow from the path in winter.

3. Notice. Either side may end this agreement with three months of notice."""

_TIDES = """Tides are caused mainly by the Moon, whose gravity pulls harder on the near side of \
the Earth than on the far side. The oceans therefore form two bulges, and most coasts pass through \
both of them every day. The Sun has a similar effect, a little under half as strong. When the two \
line up, at new moon and full moon, their pulls add together and produce spring tides. A week \
later they stand at right angles, and the weaker neap tides follow. The shape of the shore matters \
as well: a long, narrowing bay can funnel the water until it rises by more than ten metres, while \
an almost enclosed sea hardly moves at all. Harbours publish tables years ahead, because these \
motions are so regular."""

_MANUAL = """Cleaning the coffee machine

Switch the machine off and let it cool for at least twenty minutes. Remove the water tank, rinse \
it under the tap, and fill it with one part white vinegar to three parts water. Put an empty jug \
under the spout, then hold the steam button until the orange light begins to blink. The pump will \
run in short bursts for about a quarter of an hour. When the light turns green, pour the liquid \
away, refill the tank with fresh water, and run two full cycles without coffee. Finally, wipe the \
drip tray and the housing with a damp cloth. Never put any part in a dishwasher, as the heat can \
warp the seals and void the warranty."""


def _edit(request: str, language: str, code: str, old: str, new: str) -> tuple[str, str]:
    """The answer is given up to its first change, or so small a model would not make the edit."""
    message = f"```{language}\n{code}\n```\n\n{request} Give the whole function."
    return message, f"```{language}\n{code.partition(old)[0]}{new}"


# Each has the user's message, and how the answer is made to begin.
EDITS = [
    _edit("Rename `inventory` to `stock`.", "python", _INVENTORY, "inventory", "stock,"),
    _edit("Rename `settings` to `options`.", "python", _SETTINGS, "settings = ", "options ="),
    _edit("Replace each `var` with `let` or `const`.", "javascript", _RETRY, "var", "let"),
]
QUOTES = [
    (f"{_LEASE}\n\nQuote the clause about repairs, word for word.", '"2. Repairs.'),
    (f"{_TIDES}\n\nWhat causes tides? Quote the text exactly.", 'The text says: "Tides'),
    (f"{_MANUAL}\n\nHow do I clean it? Quote the manual exactly.", 'The manual says: "Switch'),
]
CHATS = [
    (message, "")
    for message in (
        "Explain in detail how vaccines train the immune system.",
        "Write a long story about a lighthouse keeper who finds a message in a bottle.",
        "I am moving to a new city next month. Give me detailed advice on making friends.",
        "Describe the causes and the consequences of the industrial revolution.",
        "Plan a relaxed three-day trip to the mountains for a family with two children.",
        "What should a beginner know before starting to run? Be thorough.",
        "Write a letter to a neighbour, thanking them at length for watering my garden.",
        "Compare electric cars with petrol cars, and discuss which suits whom.",
        "How does a bill become a law in a parliament? Go through every stage.",
        "Tell me at length how bread rises, and what can go wrong.",
        "Give me a detailed guide to preparing for a job interview.",
        "Why do the seasons change? Explain it fully to a curious child.",
        "Write an essay on whether cities should ban cars from their centres.",
        "What are good ways to learn a foreign language as an adult? Explain each.",
        "Describe the life cycle of a star from its birth to its end.",
        "How can a small shop attract more customers? Give a thorough answer.",
    )
]


def encode(model: Path, requests: Sequence[tuple[str, str]]) -> Prompts:
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": message}] for message, _ in requests]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return [
        tokenizer.encode(text + beginning, add_special_tokens=False)
        for text, (_, beginning) in zip(texts, requests, strict=True)
    ]


def repeated_share(output: Sequence[int]) -> float:
    """Of its phrases, those that it has said before."""
    phrases = [tuple(output[at : at + _PHRASE]) for at in range(len(output) - _PHRASE + 1)]
    return 1 - len(set(phrases)) / max(1, len(phrases))


def require_no_loop(output: Sequence[int]) -> None:
    """A model that loops, or runs on past its answer, would flatter any speculation."""
    if END_OF_TURN in output:
        raise RuntimeError(f"an answer ended after only {output.index(END_OF_TURN)} tokens")
    if (share := repeated_share(output)) > _MOST_REPEATED:
        raise RuntimeError(f"an answer loops: {share:.0%} of it repeats what it has said")
