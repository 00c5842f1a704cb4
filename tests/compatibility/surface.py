"""What users can rely on, as named items that each have some traits, and how two surfaces compare.

A later surface may add items and traits. The exception is a trait that begins with "requires", such
as a parameter with no default: an item may lose one, and may not gain one.
"""

from pathlib import Path

from tests.compatibility import descriptors

RELEASES = Path(__file__).with_name("releases")
DESCRIPTORS = "descriptors.txtpb"
SCHEDULER = "minimal_scheduler.py"
SEPARATOR = " | "


def breaks(released, today):
    """Each surface is {part: {item: traits}}. Gives a sentence for each thing that was taken."""
    found = []
    for part, items in released.items():
        for item, traits in items.items():
            if (now := today.get(part, {}).get(item)) is None:
                found.append(f"{part}: {item} is gone")
                continue
            lost = [each for each in traits if each not in now and not _is_demand(each)]
            found += [f"{part}: {item} has lost `{each}`" for each in lost]
            gained = [each for each in now if each not in traits and _is_demand(each)]
            found += [f"{part}: {item} now {each}" for each in gained]
    return found


def _is_demand(trait):
    return trait.startswith("requires ")


def save(surface, folder):
    """All but the protos, which `load` derives from the descriptors."""
    for part in surface.keys() - {"protos"}:
        lines = (SEPARATOR.join([item, *traits]) for item, traits in surface[part].items())
        (folder / f"{part}.txt").write_text("\n".join(lines) + "\n")


def load(folder):
    surface = {"protos": descriptors.describe(descriptors.load(folder / DESCRIPTORS))}
    for file in sorted(folder.glob("*.txt")):
        rows = (line.split(SEPARATOR) for line in file.read_text().splitlines())
        surface[file.stem] = {item: traits for item, *traits in rows}
    return surface
